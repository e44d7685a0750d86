"""ms-swift's --lora_bias, in a miniature. tests/frameworks runs the real one."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.support import miniature
from tests.support.errors import error_of
from tests.support.ranks import on_npu

SWIFT = {
    "swift/megatron/__init__.py": "",
    "swift/megatron/trainers/base.py": """
        class BaseMegatronTrainer:
            def _prepare_peft_model(self, models):
                return models
    """,
}


def lora_bias_errors(folder):
    """First no rank has a bias, and then only the second."""
    miniature.install_for("ms_swift_lora_bias", folder / str(dist.get_rank()), SWIFT)
    from swift.megatron.trainers.base import BaseMegatronTrainer

    trainer = BaseMegatronTrainer()
    trainer.args = SimpleNamespace(tuner_type="lora", lora_bias="all")
    models = [torch.nn.Linear(1, 1, bias=bias) for bias in (False, dist.get_rank() == 1)]
    return [error_of(trainer._prepare_peft_model, [model]) for model in models]


def test_every_rank_refuses_a_bias_that_one_would_train(tmp_path):
    for without_biases, with_one in on_npu(lora_bias_errors, tmp_path, world=2):
        assert without_biases is None and "--lora_bias all would train biases" in with_one
