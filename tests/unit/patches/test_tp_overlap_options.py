"""The options that tune TransformerEngine's overlap, which ours does not read."""

import pytest

from tests.support import gpt, specs
from tests.support.ranks import on_npu

SPLIT = gpt.Job(tp=2, config={"sequence_parallel": True})
OVERLAPPED = specs.configured(SPLIT, tp_comm_overlap=True)
TUNING = {
    "tp_comm_bulk_wgrad": False,
    "tp_comm_atomic_rs": True,
    "tp_comm_bootstrap_backend": "mpi",
}


def bulk_overlap_of(*jobs):
    return [gpt.transformer_config(job).tp_comm_bulk_wgrad for job in jobs]


@pytest.mark.megatron(since="0.14")
def test_each_gets_one_notice_where_it_would_have_acted():
    quiet = on_npu(bulk_overlap_of, OVERLAPPED, specs.configured(SPLIT, **TUNING))
    assert quiet == [[True, False]] and "--tp-comm-overlap-pieces" not in quiet.output
    told = on_npu(bulk_overlap_of, *[specs.configured(OVERLAPPED, **TUNING)] * 2)
    assert told == [[True, True]] and told.output.count("--tp-comm-overlap-pieces") == len(TUNING)
    assert "--no-tp-comm-bulk-wgrad" in told.output and "--tp-comm-atomic-rs" in told.output
