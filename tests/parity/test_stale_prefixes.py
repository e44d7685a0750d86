"""Reference: a new engine with the same weights, which has cached nothing."""

import pytest
import torch

from tests.support.checkpoints import without
from tests.support.generation import Case, ask, start_engine
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.17")


def after_a_refit(has_generated):
    from megatron.core.inference.config import PrefixCachingEvictionPolicy

    context = {
        "enable_prefix_caching": True,
        "prefix_caching_eviction_policy": PrefixCachingEvictionPolicy.LRU,
    }
    sampling = {"skip_prompt_log_probs": True}
    case = Case(lengths=(3,), shared=40, new_tokens=2, context=context, sampling=sampling)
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
    with torch.no_grad():
        model.decoder.layers[0].self_attention.linear_qkv.weight.data.neg_()
    ((_, log_probs),) = ask(engine, case)
    return log_probs


def all_three():
    return after_a_refit(False), after_a_refit(True), without("stale_prefixes", after_a_refit, True)


@pytest.mark.feature("Prefix caching after a refit")
def test_no_prefix_of_the_old_weights_is_served():
    ((expected, found, stock),) = on_npu(all_three)
    assert found == pytest.approx(expected, abs=1e-5)
    assert stock != pytest.approx(expected, abs=1e-3)
