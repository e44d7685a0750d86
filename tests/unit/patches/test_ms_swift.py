"""ms-swift's way into Megatron, in a miniature. tests/frameworks runs the real one.

Compared with the same miniature with the patch off.
"""

import importlib
import sys

import pytest

from tests.support import miniature
from tests.support.errors import error_of
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.16")

SWIFT = {
    "swift/model/npu_patch/mindspeed.py": """
        import sys
        def prepare_mindspeed_gdn_import():
            sys.modules["mindspeed.core"] = sys
    """,
    "swift/model/npu_patcher.py": """
        def patch_mindspeed_fla_gdn_implementation():
            import mindspeed.patch_utils
        def apply_mindspeed_patches(megatron_args):
            import mindspeed.patch_utils
    """,
    "swift/megatron/__init__.py": """
        from swift.model import npu_patcher
        from swift.model.npu_patch.mindspeed import prepare_mindspeed_gdn_import
        prepare_mindspeed_gdn_import()
        import mindspeed.megatron_adaptor
        npu_patcher.patch_mindspeed_fla_gdn_implementation()
        npu_patcher.apply_mindspeed_patches({"context_parallel_size": 1})
        DEVICE = "cuda"
    """,
    "swift/megatron/model/utils.py": """
        class MegatronBridgeBackend:
            def save_weights(self, models, args=None): pass
    """,
    "swift/megatron/utils/megatron_lm_utils.py": """
        def initialize_tp_communicators(args, config):
            import transformer_engine
    """,
    "swift/megatron/arguments/megatron_args.py": """
        class MegatronArguments:
            attention_backend = "flash_3"
            def _init_attention_backend(self):
                if self.attention_backend != "flash":
                    import transformer_engine
            def fuses(self):
                try:
                    import apex
                except ImportError:
                    return False
                return True
    """,
}


def start(folder, undo=()):
    import npu_adapter

    miniature.install_for("ms_swift", folder, SWIFT)
    for name in undo:
        npu_adapter.undo(name)
    if error := error_of(importlib.import_module, "swift.megatron"):
        return error
    from swift.megatron import DEVICE
    from swift.megatron.arguments.megatron_args import MegatronArguments
    from swift.megatron.utils.megatron_lm_utils import initialize_tp_communicators

    arguments = MegatronArguments()
    arguments._init_attention_backend()
    initialize_tp_communicators(arguments, None)
    fuses = arguments.fuses()
    fakes = [name for name in sys.modules if name.startswith(("mindspeed", "apex"))]
    return DEVICE, arguments.attention_backend, fuses, fakes


def test_it_starts_without_mindspeed_and_keeps_the_fusion_on(tmp_path):
    assert on_npu(start, tmp_path, init=False) == [("npu", "flash", True, [])]


def test_it_turns_the_fusion_off_where_megatron_has_none(tmp_path):
    (seen,) = on_npu(start, tmp_path, ["grad_accumulation"], init=False)
    assert seen == ("npu", "flash", False, [])


def test_off_it_needs_mindspeed(tmp_path):
    assert "No module named 'mindspeed'" in on_npu(start, tmp_path, ["ms_swift"], init=False)[0]


def beside_mindspeed(folder):
    import npu_adapter

    miniature.install_for("ms_swift", folder, {**SWIFT, "mindspeed/__init__.py": "pass"})
    error_of(importlib.import_module, "swift.megatron")
    (status,) = (status for status in npu_adapter.status() if status.name == "ms_swift")
    return status.state, status.reason, "mindspeed.core" in sys.modules


def test_an_installed_mindspeed_keeps_the_job(tmp_path):
    (seen,) = on_npu(beside_mindspeed, tmp_path, init=False)
    assert seen == ("skipped", "MindSpeed is installed, and the framework uses it", True)
