"""Reference: stock Megatron's forward pass without a cache, and its torch forms of its kernels."""

import dataclasses

import pytest
import torch

from tests.support.chips import ranks_are_a5
from tests.support.errors import error_of
from tests.support.generation import (
    MLA,
    Case,
    ask,
    assert_as_without_cache,
    generate_all,
    gpt,
    score_all,
    start_engine,
)
from tests.support.kernels import needs_emulator
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import installed_version, release_of

FOR_A_GPU = {"num_cuda_graphs": 2, "use_flashinfer_fused_rope": True, "unified_memory_level": 1}


def generated_and_checked(case):
    ranks = on_npu(generate_all, {"it": case})
    stock = dataclasses.replace(case, job=gpt(spec="local"))
    scores = on_reference(score_all, {"it": stock}, ranks[0])[0]
    assert_as_without_cache(case, ranks[0]["it"], scores["it"])
    return ranks.output


@pytest.mark.megatron(since="0.13")
@pytest.mark.feature("The dynamic engine, with settings for a GPU")
def test_settings_for_a_gpu_give_way_and_rank_0_says_so_once():
    minor = release_of(installed_version())[1]
    sampling = {"sampling_backend": "flashinfer"} if minor >= 18 else {}
    output = generated_and_checked(Case(context={**FOR_A_GPU, **sampling}))
    assert output.count("flashinfer-fused-rope") == (minor >= 15)
    assert output.count("sampling-backend") == (minor >= 18)


def errors_at_start(cases):
    return [error_of(lambda case=case: start_engine(case)) for case in cases]


@pytest.mark.megatron(since="0.15")
def test_without_the_patch_megatron_asks_for_flashinfer():
    (error,) = on_npu(errors_at_start, [Case(context=FOR_A_GPU)], disable=["generation"])[0]
    assert "flashinfer" in error or "mempool" in error.lower()


@pytest.mark.megatron(since="0.14")
def test_what_an_engine_cannot_do_is_refused_when_it_is_built():
    cases = {
        "only with --cache-mla-latents": Case(gpt(**MLA)),
        "--flash-decode is for the static engine": Case(gpt(flash_decode=True)),
        "does not support --cache-mla": Case(gpt(**MLA, cache_mla_latents=True), "legacy"),
    }
    for cause, error in zip(cases, on_npu(errors_at_start, list(cases.values()))[0], strict=True):
        assert cause in error


def build_a_dynamic_engine():
    from megatron.core.inference.engines import DynamicInferenceEngine

    return error_of(lambda: DynamicInferenceEngine(None, None, 0, False))


@pytest.mark.megatron(until="0.12")
def test_the_oldest_dynamic_engine_is_refused():
    assert "Use StaticInferenceEngine" in on_npu(build_a_dynamic_engine)[0]


@pytest.mark.megatron(since="0.17")
def test_speculative_decoding_gives_the_same_tokens():
    job = gpt(torch.float16, mtp_num_layers=2)
    generated_and_checked(Case(job, new_tokens=7, context={"num_speculative_tokens": 2}))


def after_a_speculative_step(form):
    from megatron.core.inference import text_generation_controllers as controllers

    module = __import__(f"{controllers.__name__}.mtp_utils_{form}", fromlist=["*"])

    def tensor(values):
        return torch.tensor(values, device=device())

    # Three requests decode, and accept two drafts, one and none. A fourth has a prompt.
    drafted, chosen = (
        tensor([[1, 2, 3, 4, 5, 0, 7, 0, 9, 8]]),
        tensor([2, 3, 4, 5, 6, 7, 8, 9, 1, 2]),
    )
    last, accepted, tokens = module.verify_speculative_tokens(drafted, chosen, 3, 1, 2)
    written = tensor([0] * 5), tensor([0] * 5), tensor([[-1, -1]] * 5), tensor([0] * 5)
    places = tensor(list(range(10, 20)))
    module.prepare_next_forward_pass(3, chosen, places, last, accepted, tokens, *written, 2)
    history = torch.arange(2.0 * 5 * 3 * 4, device=device()).view(2, 5, 3, 4)
    states = torch.zeros(2, 5, 4, device=device())
    slots = tensor([4, 0, 2, 1])
    module.mamba_state_selective_copy(history, states, tensor([0, 0, 0, 1]), slots, written[3], 2)
    return last, accepted, tokens, *written, states


def both_forms():
    from npu_adapter import emulator

    ours = after_a_speculative_step("triton")
    assert not (emulator.is_running() and emulator.usage().ai_cpu)
    return ours, after_a_speculative_step("pytorch")


@pytest.mark.megatron(since="0.18")
def test_drafts_are_accepted_as_by_megatrons_loops():
    ours, theirs = on_npu(both_forms)[0]
    torch.testing.assert_close(ours, theirs)
    assert ours[6].tolist() == [2, 1, 0, 0, 0]


def nucleus_samples(patched):
    import npu_adapter
    from npu_adapter import emulator

    if not patched:
        npu_adapter.undo("generation")
    from megatron.core.inference.sampling_params import SamplingParams

    case = Case(engine="legacy")
    engine = start_engine(case)
    controller = getattr(engine, "controller", None) or engine.text_generation_controller
    # Qwen's vocabulary. Rounded logits tie, also at the edge of the nucleus.
    logits = torch.randn(4, 151936, generator=torch.Generator().manual_seed(0)).mul(4).round()
    settings = SamplingParams(top_p=0.3, temperature=0.9)
    emulator.reset_usage()
    tokens = [controller.sample_from_logits(logits.to(device()), settings) for _ in range(3)]
    return torch.stack(tokens), emulator.usage().ai_cpu


@needs_emulator
def test_top_p_draws_megatrons_tokens_without_the_ai_cpu():
    (ours, slow), (theirs, their_slow) = (on_npu(nucleus_samples, on)[0] for on in (True, False))
    assert torch.equal(ours, theirs) and len(ours.unique()) > 4
    # An A5 scatters bool on the AI Core too.
    assert (slow, their_slow) == ({}, {} if ranks_are_a5() else {"scatter": 3})


def sampled(runs):
    return [ask(start_engine(case), case, top_k=0, seed=seed)[0][0] for case, seed in runs]


@pytest.mark.megatron(since="0.20")
def test_a_requests_seed_decides_its_tokens_in_any_batch():
    batch = Case(new_tokens=8)
    alone = dataclasses.replace(batch, lengths=batch.lengths[:1])
    first, again, other = on_npu(sampled, [(batch, 5), (alone, 5), (batch, 6)])[0]
    assert first == again != other
