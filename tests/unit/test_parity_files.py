"""Each patch has a test file, and a parity file fails unless it runs a reference."""

from npu_adapter.patching.catalogue import built_in_patches
from tests.support.ranks import ROOT

#: They compute no number that stock Megatron or torch could confirm.
NO_NUMBERS = {"checkpoint_copies", "device_arch", "torchft_staging", "torchft_streams"}


def file_of(patch):
    """A framework's patch meets only our miniature here. Its parity is in tests/frameworks."""
    folder = "unit/patches" if patch.framework or patch.name in NO_NUMBERS else "parity"
    return f"tests/{folder}/test_{patch.name}.py"


def test_each_patch_has_its_file():
    assert not [file for file in map(file_of, built_in_patches()) if not (ROOT / file).exists()]
