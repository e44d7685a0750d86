"""The patch `muon`, on a miniature of emerging-optimizers."""

import sys

from tests.support.errors import error_of
from tests.support.ranks import on_npu


def import_a_miniature(folder):
    (folder / "emerging_optimizers.py").write_text("import triton\nDEVICE = 'cuda'")
    sys.path.insert(0, str(folder))
    sys.modules["triton"] = None
    return error_of(__import__, "emerging_optimizers") or sys.modules["emerging_optimizers"].DEVICE


def test_the_package_is_translated_unless_the_patch_is_off(tmp_path):
    assert on_npu(import_a_miniature, tmp_path, init=False) == ["npu"]
    assert "triton" in on_npu(import_a_miniature, tmp_path, init=False, disable=["muon"])[0]
