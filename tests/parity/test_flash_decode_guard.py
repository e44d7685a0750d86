"""Reference: stock Megatron's forward pass over the whole text, without a cache."""

import pytest

from tests.support.generation import Case, assert_as_without_cache, generate_all, gpt, score_all
from tests.support.ranks import on_npu, on_reference


@pytest.mark.megatron(since="0.16")
def test_a_gated_attention_decodes_without_it():
    case = Case(gpt(flash_decode=True, attention_output_gate=True), "legacy")
    ranks = on_npu(generate_all, {"it": case})
    stock = {"it": Case(gpt(spec="local", attention_output_gate=True))}
    (scores,) = on_reference(score_all, stock, ranks[0])
    assert_as_without_cache(case, ranks[0]["it"], scores["it"])
    assert "flash decoding ignores attention_output_gate" in ranks.output
