"""Reference: stock Megatron's forward pass over the whole text, without a cache."""

import dataclasses

import pytest

from tests.support.generation import Case, assert_as_without_cache, generate_all, gpt, score_all
from tests.support.ranks import on_npu, on_reference

YARN = {
    "yarn_rotary_scaling_factor": 4.0,
    "yarn_original_max_position_embeddings": 32,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_mscale": 1.0,
    "yarn_mscale_all_dim": 0.0,
    "yarn_correction_range_round_to_int": False,
}


@pytest.mark.megatron(since="0.15")
def test_the_dynamic_engine_scales_as_training_does():
    case = Case(positions="yarn", attributes=YARN)
    ranks = on_npu(generate_all, {"it": case})
    stock = {"it": dataclasses.replace(case, job=gpt(spec="local"))}
    (scores,) = on_reference(score_all, stock, ranks[0])
    assert_as_without_cache(case, ranks[0]["it"], scores["it"])
