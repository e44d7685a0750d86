"""Reference: a forward pass of the same weights on one rank, without a cache.

Stock Megatron's where its own attention supports the model, and otherwise the adapter's.
"""

import dataclasses
import functools

import pytest
import torch

from tests.support.errors import error_of
from tests.support.generation import (
    MLA,
    MOE,
    Case,
    ask,
    assert_as_without_cache,
    generate_all,
    gpt,
    score_all,
    start_engine,
)
from tests.support.kernels import unguarded
from tests.support.ranks import has_npu, on_npu, on_reference
from tests.support.releases import installed_version, release_of

counted = pytest.mark.skipif(has_npu(), reason="only the emulator counts launches")

KERNEL = "npu_fused_infer_attention_score"
HALF = torch.float16
LATENTS = {**MLA, "cache_mla_latents": True}
CHUNKS = {"enable_chunked_prefill": True, "max_tokens": 64}
PREFIXES = {"enable_prefix_caching": True}
# Requests wait for blocks, and are paused for more. One more block takes the padding.
EIGHT_BLOCKS = {"buffer_size_gb": 9 * 4096 / 2**30}

# By group of ranks, the first release that has each case.
ONE_RANK = {
    "fp32": (13, Case()),
    "fp16": (13, Case(gpt(HALF, "local", softmax_scale=0.7))),
    "static engine": (12, Case(gpt(HALF), "static")),
    "flash decode": (12, Case(gpt(HALF, flash_decode=True), "static")),
    "flash decode in fp32": (12, Case(gpt(flash_decode=True, rotary_interleaved=True), "legacy")),
    "chunked prefill": (15, Case(gpt(HALF), lengths=(3, 120, 70, 1), context=CHUNKS)),
    "shared prefix": (17, Case(gpt(HALF), shared=40, context=PREFIXES)),
    "shared prefix, its scores unasked": (
        17,
        Case(gpt(HALF), shared=40, sampling={"skip_prompt_log_probs": True}, context=PREFIXES),
    ),
    "full cache": (16, Case(gpt(HALF), lengths=(30,) * 6, new_tokens=6, context=EIGHT_BLOCKS)),
    "learned positions": (13, Case(gpt(HALF).but(llama=False), positions="learned_absolute")),
    "experts": (13, Case(gpt(HALF, **MOE, moe_grouped_gemm=True))),
    "window and sink": (15, Case(gpt(HALF, window_size=(15, 0), softmax_type="learnable"))),
    "sink": (15, Case(gpt(HALF, softmax_type="learnable"))),
    "mla": (13, Case(gpt(**MLA), "static")),
    "latents": (14, Case(gpt(**LATENTS, qk_layernorm=True), lengths=(70, 3, 62, 1))),
    "latents, one token": (
        14,
        Case(gpt(HALF, "local", **LATENTS, qk_layernorm=True), lengths=(1,)),
    ),
    "latents in chunks": (16, Case(gpt(**LATENTS), lengths=(3, 70), context=CHUNKS)),
}
EXPERTS_APART = {"expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
TWO_RANKS = {
    "tensor": {
        "experts": (14, Case(gpt(HALF, tp=2, sequence_parallel=True, **MOE, **EXPERTS_APART))),
        "dense": (13, Case(gpt(HALF, tp=2))),
        "latents": (14, Case(gpt(tp=2, sequence_parallel=True, **LATENTS, qk_layernorm=True))),
        "flash decode": (12, Case(gpt(HALF, tp=2, flash_decode=True), "legacy")),
    },
    "pipeline": {
        # The dynamic engine of 0.13 asserts that a pipeline returns one row of logits.
        "dense": (14, Case(gpt(HALF, pp=2))),
        "flash decode": (12, Case(gpt(HALF, pp=2, flash_decode=True), "legacy")),
    },
}


def of_this_release(table):
    minor = release_of(installed_version())[1]
    return {name: case for name, (since, case) in table.items() if since <= minor}


@functools.cache
def on_one_rank():
    cases = of_this_release(ONE_RANK)
    answers = on_npu(generate_all, cases)[0]
    return answers, on_npu(score_all, cases, answers)[0]


@pytest.mark.parametrize("name", of_this_release(ONE_RANK))
def test_tokens_and_log_probabilities_are_those_without_a_cache(name):
    answers, scores = on_one_rank()
    assert_as_without_cache(ONE_RANK[name][1], answers[name], scores[name])


@pytest.mark.parametrize("layout", TWO_RANKS)
def test_two_ranks_generate_what_one_scores(layout):
    cases = of_this_release(TWO_RANKS[layout])
    ranks = on_npu(generate_all, cases, world=2)
    scores = on_npu(score_all, cases, ranks[-1])[0]
    for name, case in cases.items():
        assert_as_without_cache(case, ranks[-1][name], scores[name])
        assert [t for t, _ in ranks[0][name]] == [t for t, _ in ranks[1][name]]


def kernels_in(case):
    from npu_adapter import emulator

    return generate_all({"it": case}), emulator.usage().launches[KERNEL]


@counted
@pytest.mark.feature("Generation on the paged attention kernel")
@pytest.mark.parametrize("flash_decode", [False, True])
def test_the_static_engine_decodes_on_the_kernel_as_stock_megatron_scores(flash_decode):
    minor = release_of(installed_version())[1]
    engine = "static" if flash_decode or minor >= 16 or minor == 12 else "dynamic"
    case = Case(gpt(HALF, flash_decode=flash_decode or minor == 12), engine, lengths=(15, 15))
    answers, kernels = on_npu(kernels_in, case)[0]
    stock = dataclasses.replace(case, job=gpt(spec="local"))
    scores = on_reference(score_all, {"it": stock}, answers)[0]
    assert_as_without_cache(case, answers["it"], scores["it"])
    # From 0.20 the dynamic engine schedules asynchronously, and so decodes one step ahead.
    assert kernels == 2 * (case.new_tokens - 1 + (minor >= 20 and not flash_decode))


@unguarded
def cost_of_two_steps(job, requests):
    from npu_adapter import emulator

    costs = []
    for new_tokens in (3, 3, 5):  # The first run fills caches of masks and tables.
        case = Case(job, lengths=tuple(range(2, 2 + requests)), new_tokens=new_tokens)
        engine = start_engine(case)
        emulator.reset_usage()
        ask(engine, case)
        costs.append(emulator.usage())
    return costs[2].launches - costs[1].launches, costs[2].syncs - costs[1].syncs


def costs_by_requests(jobs):
    return [[cost_of_two_steps(job, requests) for requests in (2, 10)] for job in jobs]


@counted
@pytest.mark.megatron(since="0.14")
def test_a_decode_step_launches_and_waits_no_more_for_more_requests():
    routes = on_npu(costs_by_requests, [gpt(torch.bfloat16), gpt(), gpt(**LATENTS)])[0]
    for few, many in routes:
        assert few == many
    assert [few[0][KERNEL] for few, _ in routes] == [4, 0, 0]


def failure_of(case):
    return error_of(lambda: generate_all({"it": case}))


@pytest.mark.megatron(since="0.13")
def test_off_the_error_names_the_switch():
    assert "DISABLE=paged_attention" in on_npu(failure_of, Case(), disable=["paged_attention"])[0]
