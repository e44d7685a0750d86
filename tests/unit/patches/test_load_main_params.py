"""Each master weight is the value that the checkpoint gives it."""

import pytest
import torch

from tests.support import gpt
from tests.support.moe import moe_job
from tests.support.ranks import on_npu


def load_master_weights(chunks):
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    experts = {"num_moe_experts": 24, "expert_model_parallel_size": 2, "moe_grouped_gemm": True}
    job = moe_job(torch.bfloat16, "te", **experts).but(distributed_optimizer=True)
    trainer = gpt.Trainer(job.but(batch=2))
    if chunks == 1:
        trainer.run(1)
    models = [trainer.distribute(trainer.build_gpt()) for _ in range(chunks)]
    config = OptimizerConfig(lr=1e-3, bf16=True, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(config, models)
    state, wanted = {}, {}
    for i, model in enumerate(models):
        weights = state["model" if chunks == 1 else f"model{i}"] = {}
        for name, param in model.module.module.named_parameters():
            wanted[param] = 1 + (len(wanted) + 0.5) / 4096  # No bf16 has this value.
            weights[name] = torch.full_like(param, wanted[param], dtype=torch.float32)
    optimizer.reload_model_params(state_dict=state)
    masters = {param: getattr(param, "main_param", None) for param in wanted}
    return [bool(m.eq(wanted[p]).all()) for p, m in masters.items() if m is not None]


def load_with_one_chunk_and_with_two():
    from megatron.core import parallel_state

    loaded = load_master_weights(1)
    parallel_state.destroy_model_parallel()
    return loaded + load_master_weights(2)


@pytest.mark.megatron(since="0.14")
@pytest.mark.feature("Master weights from a checkpoint")
def test_every_expert_gets_its_own_master_weights():
    for loaded in on_npu(load_with_one_chunk_and_with_two, world=2):
        assert len(loaded) > 3 * 48 and all(loaded)
