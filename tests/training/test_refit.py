"""An engine that has generated goes on with the weights that are loaded into its model."""

import pytest

from tests.support.generation import MLA, Case, ask, gpt, start_engine
from tests.support.ranks import on_npu


def answers_after_a_load(case):
    used, new = start_engine(case), start_engine(case)
    models = [engine.controller.inference_wrapped_model.model for engine in (used, new)]
    names = list(models[0].state_dict())
    loaded = {name: weight.detach() * 1.5 for name, weight in models[0].named_parameters()}
    before = ask(used, case)
    assert list(models[0].state_dict()) == names
    for model in models:
        model.load_state_dict(loaded, strict=False, assign=True)
    return before, ask(used, case), ask(new, case)


@pytest.mark.megatron(since="0.14")
def test_a_cache_of_latents_is_expanded_with_the_loaded_weights():
    case = Case(gpt(**MLA, cache_mla_latents=True, qk_layernorm=True), lengths=(5, 3), new_tokens=2)
    ((before, after, expected),) = on_npu(answers_after_a_load, case)
    assert after == expected != before
