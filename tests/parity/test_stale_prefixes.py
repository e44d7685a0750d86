"""Reference: stock Megatron's forward pass with the new weights, without a cache."""

import pytest

from tests.support import generation
from tests.support.checkpoints import without
from tests.support.generation import Case, ask, assert_as_without_cache, gpt, start_engine
from tests.support.ranks import on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.17")


PROMPT = {"lengths": (3,), "shared": 40, "new_tokens": 2}


def refit(model):
    model.decoder.layers[0].self_attention.linear_qkv.weight.data.neg_()
    return model


def after_a_refit(has_generated):
    from megatron.core.inference.config import PrefixCachingEvictionPolicy

    context = {
        "enable_prefix_caching": True,
        "prefix_caching_eviction_policy": PrefixCachingEvictionPolicy.LRU,
    }
    sampling = {"skip_prompt_log_probs": True}
    case = Case(**PROMPT, context=context, sampling=sampling)
    engine = start_engine(case)
    model, lengths = engine.controller.inference_wrapped_model.model, []
    model.decoder.register_forward_hook(
        lambda *_: lengths.append(engine.context.active_token_count)
    )
    for _ in range(2 * has_generated):
        lengths.clear()
        ask(engine, case)
        longest = max(lengths)
    assert not has_generated or longest < 40, "with the same weights, the cache serves"
    refit(model)
    return ask(engine, case)[0]


def scores_after_a_refit(case, answer):
    build = generation.build
    generation.build = lambda case: refit(build(case))
    return generation.score_all({"": case}, {"": [answer]})[""]


def all_three():
    import npu_adapter

    stock = without("stale_prefixes", after_a_refit, True)
    npu_adapter.apply("stale_prefixes")
    return after_a_refit(False), after_a_refit(True), stock


@pytest.mark.feature("Prefix caching after a refit")
def test_no_prefix_of_the_old_weights_is_served():
    ((expected, found, stock),) = on_npu(all_three)
    assert found[1] == pytest.approx(expected[1], abs=1e-5)
    assert stock[1] != pytest.approx(expected[1], abs=1e-3)
    case = Case(gpt(spec="local"), **PROMPT)
    assert_as_without_cache(case, [found], on_reference(scores_after_a_refit, case, found)[0])
