"""Each patch has a test file, and a parity file fails unless it runs a reference."""

import subprocess
import sys

import pytest

from npu_adapter.patching.catalogue import built_in_patches
from tests.support.ranks import ROOT, clean_env

#: They compute no number that stock Megatron or torch could confirm.
NO_NUMBERS = {
    "checkpoint_copies",
    "device_arch",
    "dsa_indexer_loss",
    "eviction_stop_words",
    "load_main_params",
    "moe_loss_logging",
    "moe_upcycling",
    "muon_output_gate",
    "optimizer_param_order",
    "prefix_cache_leak",
    "torchft_staging",
    "torchft_streams",
}


def file_of(patch):
    """A framework's patch meets only our miniature here. Its parity is in tests/frameworks."""
    folder = "unit/patches" if patch.framework or patch.name in NO_NUMBERS else "parity"
    return f"tests/{folder}/test_{patch.name}.py"


def test_each_patch_has_its_file():
    assert not [file for file in map(file_of, built_in_patches()) if not (ROOT / file).exists()]


HEAD = """
import pytest
from tests.support import ranks
ranks._run = lambda *args, **options: None
def test_ours(): pass
"""
FILES = {
    "ours_only": "",
    "compared": "def test_stock(): ranks.on_reference(print)",
    "skipped": "def test_stock(): pytest.skip()",
    "only_when_slow": "@pytest.mark.slow\ndef test_stock(): ranks.on_reference(print)",
}


@pytest.mark.parametrize(
    ("arguments", "blamed"),
    [
        (["-mnot slow", "-n1"], {"ours_only", "only_when_slow"}),
        (["-ktest_ours"], {"ours_only", "only_when_slow"}),
        (["parity/test_compared.py::test_ours"], set()),
    ],
)
def test_a_file_that_ran_whole_and_without_a_reference_fails(tmp_path, arguments, blamed):
    (tmp_path / "parity").mkdir()
    for name, test in FILES.items():
        (tmp_path / f"parity/test_{name}.py").write_text(HEAD + test)
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", *arguments]
    env = clean_env()
    env["PYTHONPATH"] = f"{ROOT}:{env.get('PYTHONPATH', '')}"
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=99)
    assert {name for name in FILES if f"test_{name}.py compared only" in run.stdout} == blamed
    assert run.returncode == bool(blamed), run.stdout
