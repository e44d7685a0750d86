"""verl's own offloads, without Ray.

Reference: the same offload before the first step, and the same job without offloads.
"""

import gc

import pytest
import torch

from tests.frameworks.verl import inputs
from tests.support.ranks import on_npu

pytestmark = pytest.mark.slow

EXPERTS = {"num_moe_experts": 4, "moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}
HALF_MOMENTS = {
    "use_precision_aware_optimizer": True,
    "exp_avg_dtype": torch.float16,
    "exp_avg_sq_dtype": torch.float16,
}
JOBS = {
    "experts": {"spec": "te", "config": {**EXPERTS, "gradient_accumulation_fusion": True}},
    "local": {"spec": "local"},
    "half moments": {"spec": "te", "optimizer": HALF_MOMENTS},
}


def train(options, offloads):
    """Return the losses, and the bytes on the device before each step."""
    from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
    from verl.utils import megatron_utils as verl

    from npu_adapter.acceptance.job import Job, Trainer

    trainer = Trainer(Job(dtype=torch.bfloat16, distributed_optimizer=True, **options))
    dispatchers = [m.token_dispatcher for m in trainer.gpt.modules() if hasattr(m, "router")]
    as_built = [dict(vars(dispatcher)) for dispatcher in dispatchers]
    losses, held = [], []
    for _ in range(3):
        if offloads:
            verl.offload_megatron_model_to_cpu([trainer.model])
            verl.offload_megatron_optimizer(trainer.optimizer)
            # As on a GPU, Megatron itself keeps this scalar and the last routing.
            MoEAuxLossAutoScaler.main_loss_backward_scale = None
            for dispatcher, attributes in zip(dispatchers, as_built, strict=True):
                dispatcher.__dict__ = dict(attributes)
            gc.collect()
            held.append(torch.npu.memory_allocated())
            verl.load_megatron_model_to_gpu([trainer.model])
            verl.load_megatron_optimizer(trainer.optimizer)
        trainer.model.zero_grad_buffer()
        trainer.optimizer.zero_grad()
        losses.append(trainer.forward_backward())
        trainer.optimizer.step()
    return losses, held


def train_each():
    offloaded = {name: train(job, True) for name, job in JOBS.items()}
    return {name: (train(job, False)[0], *offloaded[name]) for name, job in JOBS.items()}


def test_steps_leave_nothing_on_the_device_and_training_goes_on():
    [results] = on_npu(train_each, env=inputs.OFFLINE)
    assert all(losses == expected for expected, losses, _ in results.values()), results
    held = {name: result[2] for name, result in results.items()}
    assert held == {name: sizes[:1] * 3 for name, sizes in held.items()}
