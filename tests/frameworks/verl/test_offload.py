"""verl's own offloads, without Ray.

Reference: the same offload before the first step, and the same job without offloads.
"""

import gc

import pytest
import torch

from tests.frameworks.verl import inputs
from tests.support import fp8
from tests.support.ranks import on_npu

pytestmark = [pytest.mark.slow, pytest.mark.deterministic]

EXPERTS = {"num_moe_experts": 4, "moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall"}
HALF_MOMENTS = {
    "use_precision_aware_optimizer": True,
    "exp_avg_dtype": torch.float16,
    "exp_avg_sq_dtype": torch.float16,
}
ACTIVATIONS_ON_HOST = {
    "fine_grained_activation_offloading": True,
    "offload_modules": ["qkv_linear", "core_attn", "attn_proj"],
    "min_offloaded_tensor_size": 64,
}
JOBS = {
    "experts": {"spec": "te", "config": {**EXPERTS, "gradient_accumulation_fusion": True}},
    "local": {"spec": "local"},
    "half moments": {"spec": "te", "optimizer": HALF_MOMENTS},
    "swapped": {"spec": "te", "config": {"swap_optimizer": True}},
    "swapped halves": {"spec": "te", "config": {"swap_optimizer": True}, "optimizer": HALF_MOMENTS},
    "swapped activations": {"spec": "te", "config": ACTIVATIONS_ON_HOST},
}
FP8 = {"fp8": "hybrid", "fp8_amax_history_len": 4, "hidden_size": 64, "ffn_hidden_size": 128}
FP8_JOBS = {
    recipe: {"spec": "te", "sequence": 64, "config": {**FP8, "fp8_recipe": recipe}}
    for recipe in ("delayed", "tensorwise", "blockwise", "mxfp8")
}


def train(options, offloads):
    """Return the losses, and the bytes on the device at each offload."""
    from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
    from verl.utils import megatron_utils as verl

    from npu_adapter.acceptance.job import Job, Trainer

    trainer = Trainer(Job(dtype=torch.bfloat16, distributed_optimizer=True, **options))
    dispatchers = [m.token_dispatcher for m in trainer.gpt.modules() if hasattr(m, "router")]
    as_built = [dict(vars(dispatcher)) for dispatcher in dispatchers]
    losses, held = [], []

    def offload():
        verl.offload_megatron_model_to_cpu([trainer.model])
        verl.offload_megatron_optimizer(trainer.optimizer)
        # As on a GPU, Megatron itself keeps this scalar and the last routing.
        MoEAuxLossAutoScaler.main_loss_backward_scale = None
        for dispatcher, attributes in zip(dispatchers, as_built, strict=True):
            dispatcher.__dict__ = dict(attributes)
        torch.distributed.barrier()  # As verl does. A group holds on to its latest collective.
        gc.collect()
        held.append(torch.npu.memory_allocated())

    for _ in range(3):
        if offloads:
            offload()
            verl.load_megatron_model_to_gpu([trainer.model])
            verl.load_megatron_optimizer(trainer.optimizer)
        trainer.model.zero_grad_buffer()
        trainer.optimizer.zero_grad()
        losses.append(trainer.forward_backward())
        trainer.optimizer.step()
    if offloads:
        offload()
    return losses, held


def train_each(jobs):
    if jobs == FP8_JOBS:
        fp8.as_a5()
    offloaded = {name: train(job, True) for name, job in jobs.items()}
    return {name: (train(job, False)[0], *offloaded[name]) for name, job in jobs.items()}


@pytest.mark.parametrize("jobs", [JOBS, FP8_JOBS], ids=["bf16", "fp8"])
def test_steps_leave_nothing_on_the_device_and_training_goes_on(jobs):
    [results] = on_npu(train_each, jobs, env=inputs.OFFLINE)
    assert all(losses == expected for expected, losses, _ in results.values()), results
    held = {name: result[2] for name, result in results.items()}
    assert held == {name: sizes[:1] * 4 for name, sizes in held.items()}
    # Megatron's own few scalars, such as RoPE's frequencies, take a block of 512 bytes each.
    assert max(map(max, held.values())) <= 2048, held
