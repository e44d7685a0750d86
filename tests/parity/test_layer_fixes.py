"""Reference: stock Megatron on one rank, without recomputation or fusions; and each chunk's
upcycling on its own."""

import pytest
import torch

from tests.support import gpt, specs
from tests.support.moe import EXPERTS
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import installed_version, release_of
from tests.support.runs import assert_same_run

RELEASE = release_of(installed_version())
JOB = gpt.Job(steps=2, batch=2)


def train_each(jobs):
    from megatron.core import parallel_state

    runs = []
    for job in jobs:
        runs.append(specs.Trainer(job).run(job.steps))
        parallel_state.destroy_model_parallel()
    return runs


def pair(both, **ours):
    return JOB.but(tp=2, config={**both, **ours}), JOB.but(config=both)


@pytest.mark.feature("Gates, clamps and uneven recomputation")
def test_each_trains_as_stock_megatron_on_one_rank():
    chunks = {"recompute_granularity": "full", "recompute_method": "uniform"}
    pairs = [pair({"num_layers": 3}, **chunks, recompute_num_layers=2)]
    if RELEASE >= (0, 16):
        pairs.append(pair({"attention_output_gate": True, "num_query_groups": 1}))
        clamped = {"activation_func_clamp_value": 0.2, "moe_shared_expert_intermediate_size": 16}
        fast = {"bias_activation_fusion": True, "moe_shared_expert_overlap": True}
        pairs.append(pair({**EXPERTS, **clamped}, **fast, sequence_parallel=True))
    found = on_npu(train_each, [ours for ours, _ in pairs], world=2)[0]
    expected = on_reference(train_each, [stock for _, stock in pairs])[0]
    for run, stock in zip(found, expected, strict=True):
        assert_same_run(run, stock)


def train_fused(layouts):
    from megatron.core import parallel_state

    runs = []
    for tp, config in layouts:
        job = specs.configured(specs.MODELS["mla"], mla_down_proj_fusion=True, **config)
        dense = {**job.config, "moe_layer_freq": [0, 0], "qk_layernorm": True}
        runs.append(specs.Trainer(job.but(tp=tp, spec="te", config=dense)).run(2))
        parallel_state.destroy_model_parallel()
    return runs


@pytest.mark.megatron(since="0.17")
def test_a_fused_down_projection_trains_as_on_one_rank():
    (alone,) = on_npu(train_fused, [(1, {})])[0]
    for run in on_npu(train_fused, [(2, {}), (2, {"sequence_parallel": True})], world=2)[0]:
        assert_same_run(run, alone)


def train_with_an_fp32_residual():
    job = JOB.but(pp=2, dtype=torch.bfloat16, config={"fp32_residual_connection": True})
    trainer, types = gpt.Trainer(job), set()
    (layer,) = trainer.gpt.decoder.layers
    layer.register_forward_hook(lambda _, inputs, outputs: types.add(outputs[0].dtype))
    return trainer.run(job.steps), types


@pytest.mark.slow
def test_an_fp32_residual_stays_so_through_a_pipeline():
    (stock,) = on_reference(gpt.train, JOB)
    for run, types in on_npu(train_with_an_fp32_residual, world=2):
        assert types == {torch.float32}
        assert_same_run(run, stock, 2e-2, relative=True)


def sum_a_transpose():
    from megatron.core import tensor_parallel

    import npu_adapter

    gpt.start_megatron(tp=2)
    reduce = tensor_parallel.reduce_from_tensor_model_parallel_region
    summed = reduce(torch.ones(3, 4, device=device()).t())
    npu_adapter.undo("layer_fixes")
    return summed, reduce(torch.ones(3, 4, device=device()).t())


def test_a_strided_tensor_is_summed():
    summed, stock = on_npu(sum_a_transpose, world=2)[0]
    assert summed.eq(2).all() and stock.eq(1 if RELEASE < (0, 19) else 2).all()


def upcycle_two_chunks():
    from megatron.core import parallel_state
    from megatron.core.transformer.moe.upcycling_utils import upcycle_state_dict

    job = JOB.but(spec="te")
    dense = gpt.Trainer(job).gpt
    parallel_state.destroy_model_parallel()
    moe = gpt.Trainer(job.but(config={**EXPERTS, "moe_ffn_hidden_size": 64})).gpt
    states = [*upcycle_state_dict([moe] * 2, [dense] * 2).values()]
    states.append(upcycle_state_dict([moe], [dense])["model"])
    return [{k: v for k, v in state.items() if k.endswith("weight")} for state in states]


@pytest.mark.megatron(since="0.13")
def test_every_chunk_is_upcycled():
    *chunks, alone = on_npu(upcycle_two_chunks)[0]
    torch.testing.assert_close(chunks, [alone] * 2)
