"""Reference: the learning rates and the weights that the job is given; and the layout of a gated
projection, as Megatron's attention cuts it."""

import pytest
import torch

from tests.support import gpt
from tests.support.moe import moe_job
from tests.support.rank import device
from tests.support.ranks import on_npu


def rates_after_a_resume():
    from megatron.core import parallel_state
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    import npu_adapter

    def start(lr, **choice):
        parallel_state.destroy_model_parallel()
        trainer = gpt.Trainer(gpt.Job(batch=1, optimizer={"lr": lr}))
        schedule = 0.0, lr, 0.0, 0, 10, "linear", 0.0, 0.0, 10, "constant"
        return trainer, OptimizerParamScheduler(trainer.optimizer, *schedule, **choice)

    def resume(override):
        choice = {"use_checkpoint_opt_param_scheduler": not override}
        trainer, scheduler = start(0.004, override_opt_param_scheduler=override, **choice)
        trainer.optimizer.load_state_dict(first.optimizer.state_dict())
        scheduler.load_state_dict(saved.state_dict())
        scheduler.step(3)
        return [group["lr"] for group in trainer.optimizer.param_groups]

    first, saved = start(0.01)
    first.run(1)
    saved.step(2)
    rates = [resume(True), resume(False)]
    npu_adapter.undo("optimizer_fixes")
    return [*rates, resume(True)]


@pytest.mark.feature("A resume with another learning rate")
def test_an_override_sets_the_rate_of_every_group():
    overridden, kept, stock = on_npu(rates_after_a_resume)[0]
    assert overridden == pytest.approx([0.004 / 2] * 2)
    assert kept == stock == pytest.approx([0.01 / 2] * 2)


def load_master_weights(chunks):
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    experts = {"num_moe_experts": 24, "expert_model_parallel_size": 2, "moe_grouped_gemm": True}
    job = moe_job(torch.bfloat16, "te", **experts).but(distributed_optimizer=True)
    trainer = gpt.Trainer(job)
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
def test_every_expert_gets_its_own_master_weights():
    for loaded in on_npu(load_with_one_chunk_and_with_two, world=2):
        assert len(loaded) > 3 * 48 and all(loaded)


def weights_in_the_optimizers_state():
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    trainer = gpt.Trainer(gpt.Job(dtype=torch.bfloat16, distributed_optimizer=True))
    half, module = trainer.model.module, trainer.gpt
    module.decoder.gain = torch.nn.Parameter(torch.full([32], 7.0, device=device()))
    model = type(trainer.model)(trainer.config, trainer.ddp_config, half)
    config = OptimizerConfig(lr=1e-3, bf16=True, use_distributed_optimizer=True)
    (optimizer,) = get_megatron_optimizer(config, [model]).chained_optimizers
    params = [module.decoder.gain, module.decoder.final_layernorm.weight]
    saved = [optimizer._get_main_param_and_optimizer_states(p)["param"].detach() for p in params]
    return saved, [param.detach().float() for param in params]


def test_with_fp32_and_bf16_parameters_each_is_saved_with_its_own_state():
    torch.testing.assert_close(*on_npu(weights_in_the_optimizers_state)[0])


def widths_for_muon():
    from megatron.core.optimizer.emerging_optimizers import _get_qkv_split_shapes

    trainer = gpt.Trainer(gpt.Job(config={"attention_output_gate": True}))
    rows = len(trainer.gpt.decoder.layers[0].self_attention.linear_qkv.weight)
    return _get_qkv_split_shapes(trainer.config), rows // trainer.config.num_query_groups


@pytest.mark.megatron(since="0.18", until="0.19")
def test_muon_cuts_the_gate_out_of_the_projection():
    widths, rows = on_npu(widths_for_muon)[0]
    assert widths == [16, 16, 8, 8] and sum(widths) == rows
