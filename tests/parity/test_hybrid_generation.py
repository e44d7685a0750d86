"""Hybrid models in each of Megatron's engines.

Reference: stock Megatron's forward pass without a cache, on one rank.
"""

import dataclasses

import pytest

from tests.parity import test_gated_delta_net, test_mamba
from tests.support import generation
from tests.support.errors import error_of
from tests.support.generation import Case, assert_as_without_cache, gpt
from tests.support.gpt import fill_weights, gpt_model, start_megatron, transformer_config
from tests.support.rank import device, megatron_release
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import release_of

MAMBA, DELTA = test_mamba.SIZES, test_gated_delta_net.SIZES
DELTA_LAYERS = {**DELTA, "experimental_attention_variant": None, "is_hybrid_model": True}
# The first prompt's last piece is shorter than the convolution, and prefill runs beside decode.
CHUNKED = {
    "lengths": (66, 3, 120, 1),
    "context": {"enable_chunked_prefill": True, "max_tokens": 64, "max_requests": 8},
}
FEW_SLOTS = {"lengths": (5, 9, 2, 7, 3, 12), "context": {"max_requests": 4}}

#: Each case, and the first release whose engine can run it.
CASES = {
    "Mamba, legacy engine": (Case(gpt(**MAMBA), "legacy"), "0.13"),
    "Mamba, static engine": (Case(gpt(**MAMBA), "static"), "0.16"),
    "Mamba, dynamic engine": (Case(gpt(**MAMBA), lengths=(70, 3, 14, 1)), "0.16"),
    "Mamba, chunked prefill": (Case(gpt(**MAMBA), **CHUNKED), "0.16"),
    "delta net, legacy engine": (Case(gpt(**DELTA), "legacy"), "0.16"),
    "delta net, static engine": (Case(gpt(**DELTA), "static"), "0.16"),
    "delta net, chunked prefill": (Case(gpt(**DELTA), **CHUNKED), "0.16"),
    "delta net, slots used again": (Case(gpt(**DELTA), **FEW_SLOTS), "0.16"),
    "delta net in a HybridModel": (Case(gpt(**DELTA_LAYERS), lengths=(70, 3, 14, 1)), "0.20"),
}
ON_TWO_RANKS = {"Mamba": Case(gpt(tp=2, **MAMBA)), "delta net": Case(gpt(tp=2, **DELTA))}


def build(case):
    from megatron.core import parallel_state

    config = transformer_config(case.job)
    if not parallel_state.is_initialized():
        start_megatron(case.job.tp)
    if config.is_hybrid_model:
        pattern = "M*" if "mamba_state_dim" in case.job.config else "G*"
        model = test_mamba.hybrid_model(config, pattern=pattern, parallel_output=False)
    else:
        spec = test_gated_delta_net.block_spec(config)
        model = gpt_model(case.job, config, spec, parallel_output=False)
    fill_weights(model.to(device()))
    for name, weight in model.named_parameters():
        if "conv1d" in name or "in_proj.weight" in name:
            weight.data *= 4  # So that the states matter to the next token.
    return model.eval()


def start_engine(case):
    from megatron.core import utils

    model = build(case)
    generation.build = lambda case: model
    if case.engine == "dynamic" and model.config.is_hybrid_model:
        if megatron_release() >= (0, 17):
            from megatron.core.inference.config import MambaInferenceStateConfig

            states = MambaInferenceStateConfig.from_model(model)
        else:
            states = utils.get_mamba_inference_state_config_from_model(model)
        context = {**case.context, "mamba_inference_state_config": states}
        case = dataclasses.replace(case, context=context)
    return generation.start_engine(case)


def generate_all(cases):
    return {name: generation.ask(start_engine(case), case) for name, case in cases.items()}


def score_all(cases, answers):
    generation.build = build
    return generation.score_all(cases, answers)


def those_of_this_release():
    return {
        n: case for n, (case, since) in CASES.items() if megatron_release() >= release_of(since)
    }


@pytest.fixture(scope="module")
def results():
    (cases,) = on_npu(those_of_this_release, init=False)
    (answers,) = on_npu(generate_all, cases)
    # Stock Megatron builds this one only on TransformerEngine's layers.
    ours = {name: cases.pop(name) for name in list(cases) if "HybridModel" in name}
    (scores,) = on_reference(score_all, cases, answers)
    return answers, scores | (on_npu(score_all, ours, answers)[0] if ours else {})


@pytest.mark.feature("Generation with hybrid models")
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.megatron(since=since)) for n, (_, since) in CASES.items()],
)
def test_tokens_and_log_probabilities_are_those_without_a_cache(results, name):
    assert_as_without_cache(CASES[name][0], *(result[name] for result in results))


@pytest.mark.slow
@pytest.mark.megatron(since="0.16")
def test_under_tensor_parallelism():
    answers = on_npu(generate_all, ON_TWO_RANKS, world=2)[0]
    (scores,) = on_reference(score_all, ON_TWO_RANKS, answers)
    for name, case in ON_TWO_RANKS.items():
        assert_as_without_cache(case, answers[name], scores[name])


def error_of_prefix_caching():
    return error_of(generate_all, {"": Case(gpt(**DELTA), context={"enable_prefix_caching": True})})


@pytest.mark.megatron(since="0.17")
def test_a_delta_net_refuses_prefix_caching():
    assert "cannot generate with enable_prefix_caching" in on_npu(error_of_prefix_caching)[0]


SHARED_PREFIX = {
    "enable_prefix_caching": True,
    "prefix_caching_mamba_gb": 0.01,
    "materialize_only_last_token_logits": True,
    "max_sequence_length": 384,
    "max_tokens": 384,
    "block_size_tokens": 128,
    "buffer_size_gb": 0.01,
}


def ask_twice(case, skips_prompt):
    """The second answer, and the most tokens that one of its steps computed."""
    from megatron.core.inference.config import PrefixCachingEvictionPolicy

    case.context["prefix_caching_eviction_policy"] = PrefixCachingEvictionPolicy.LRU
    engine, sizes = start_engine(case), []
    generation.ask(engine, case, return_log_probs=False)
    mixer = generation.build(case).decoder.layers[0].mixer
    mixer.register_forward_pre_hook(lambda module, args: sizes.append(len(args[0])))
    return generation.ask(engine, case, skip_prompt_log_probs=skips_prompt), max(sizes)


@pytest.mark.slow
@pytest.mark.megatron(since="0.17")
@pytest.mark.parametrize("skips_prompt", [True, False])
def test_mamba_goes_on_from_a_cached_prefix_unless_its_scores_are_asked(skips_prompt):
    context = {**SHARED_PREFIX, "materialize_only_last_token_logits": skips_prompt}
    case = Case(gpt(**MAMBA), lengths=(260,), context=context)
    ((answers, computed),) = on_npu(ask_twice, case, skips_prompt)
    assert (computed < 128) == skips_prompt
    assert_as_without_cache(
        case, answers, on_reference(score_all, {"": case}, {"": answers})[0][""]
    )
