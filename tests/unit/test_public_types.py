"""What a user's type checker and the manual see of the public modules."""

import re
import subprocess
import sys

from npu_adapter import emulator, parallel
from tests.support.ranks import ROOT

PROGRAM = """\
from npu_adapter import checkpoint, parallel
parallel.build_mesh()
checkpoint.to_cpu(value=1)
parallel.paralelize  # wrong
parallel.build_mesh(nonsense=2)  # wrong
checkpoint.to_megatorn  # wrong
checkpoint.to_cpu(1, nonsense=2)  # wrong
""" + "".join(f"parallel.{name}\n" for name in parallel.__all__)


def test_mypy_rejects_misspelt_names_and_arguments():
    # Without torch's types, this takes seconds.
    options = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *options, "--cache-dir=/dev/null", "-c", PROGRAM]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    rejected = list(map(int, re.findall(r"<string>:(\d+): error", result.stdout)))
    wrong = [n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")]
    assert rejected == wrong, result.stdout + result.stderr


def test_the_lazy_names_are_the_declared_ones():
    assert sorted(parallel._EXPORTS) == sorted(parallel.__all__)


def test_the_emulator_names_that_the_manual_teaches_are_public():
    taught = set(re.findall(r"\bemulator\.(\w+)\(", (ROOT / "docs/emulator.md").read_text()))
    assert "usage" in taught and taught <= set(emulator.__all__)
