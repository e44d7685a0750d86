"""Reference: stock Megatron without recomputation."""

import pytest

from tests.support import gpt
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

JOB = gpt.Job(steps=2, batch=2, config={"num_layers": 3})
CHUNKS = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2}


@pytest.mark.feature("Gates, clamps and uneven recomputation")
def test_a_last_chunk_that_is_not_full_is_recomputed():
    found = on_npu(gpt.train, JOB.but(config=JOB.config | CHUNKS))[0]
    assert_same_run(found, on_reference(gpt.train, JOB)[0])
