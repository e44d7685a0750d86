"""Reference: stock Megatron on one rank."""

import pytest

from tests.support import gpt
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

JOB = gpt.Job(steps=2, batch=2, config={"attention_output_gate": True, "num_query_groups": 1})


@pytest.mark.megatron(since="0.16")
@pytest.mark.feature("Gates, clamps and uneven recomputation")
def test_ranks_that_share_a_key_head_train_as_one():
    found = on_npu(gpt.train, JOB.but(tp=2), world=2)[0]
    assert_same_run(found, on_reference(gpt.train, JOB)[0])
