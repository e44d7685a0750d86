"""Reference: stock Megatron's forward pass over the whole text, without a cache."""

import pytest

from tests.support import stock_mends
from tests.support.generation import (
    MLA,
    Case,
    assert_as_without_cache,
    generate_all,
    gpt,
    score_all,
)
from tests.support.ranks import on_npu, on_reference

MODEL = MLA | {"kv_channels": MLA["v_head_dim"]}  # By which stock attention sizes its output.


def score_on_stock(cases, answers):
    stock_mends.let_latent_attention_run()
    return score_all(cases, answers)


@pytest.mark.megatron(since="0.16")
def test_the_static_engine_caches_latents():
    case = Case(gpt(**MODEL, cache_mla_latents=True), "static")
    ranks = on_npu(generate_all, {"it": case})
    stock = {"it": Case(gpt(spec="local", **MODEL))}
    (scores,) = on_reference(score_on_stock, stock, ranks[0])
    assert_as_without_cache(case, ranks[0]["it"], scores["it"])
