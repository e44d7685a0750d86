"""ms-swift's save under Megatron-FSDP, in a miniature. tests/frameworks runs the real one."""

from types import SimpleNamespace
from unittest import mock

from tests.support import miniature
from tests.support.ranks import on_npu

SWIFT = {
    "swift/megatron/__init__.py": "",
    "swift/megatron/trainers/base.py": """
        def save_mcore_checkpoint(model): model.save_shards()
        class BaseMegatronTrainer:
            def save_checkpoint(self):
                save_mcore_checkpoint(self.wrapped_models[0].module)
                self.wrapped_models[0].module.export()
    """,
}


def calls(folder):
    miniature.install_for("ms_swift_fsdp_export", folder, SWIFT)
    from swift.megatron.trainers.base import BaseMegatronTrainer

    trainer, found = BaseMegatronTrainer(), []
    for is_sharded in (False, True):
        trainer.args = SimpleNamespace(use_megatron_fsdp=is_sharded, save_safetensors=True)
        trainer.wrapped_models = [SimpleNamespace(module=(model := mock.Mock()))]
        trainer.save_checkpoint()
        found.append([name for name, *_ in model.method_calls])
    return found


def test_weights_are_gathered_between_the_checkpoint_and_the_export(tmp_path):
    ((plain, sharded),) = on_npu(calls, tmp_path, init=False)
    assert plain == ["save_shards", "export"]
    gather = ["start_param_sync", "_replace_param_with_raw_if_needed"]
    assert sharded == ["save_shards", *gather, "export", "synchronize_param_gather"]
