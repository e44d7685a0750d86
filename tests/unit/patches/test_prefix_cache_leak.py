"""No block stays in use after its requests have ended."""

import pytest

from tests.support import generation
from tests.support.generation import Case
from tests.support.ranks import on_npu


def references_left():
    case = Case(lengths=(3, 3, 3), shared=40, context={"enable_prefix_caching": True})
    engine = generation.start_engine(case)
    generation.ask(engine, case, return_log_probs=False)
    return int(engine.context.kv_block_allocator.block_ref_counts.sum())


@pytest.mark.megatron(since="0.17", until="0.20")
def test_requests_that_end_together_free_their_prefix():
    assert on_npu(references_left) == [0]
