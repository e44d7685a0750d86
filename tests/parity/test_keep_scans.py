"""Reference: the torch route that stock Megatron's gated delta net takes in deterministic mode."""

import pytest

from tests.parity.test_gated_delta_net import JOB, DeltaNet
from tests.support import hybrids
from tests.support.kernels import needs_emulator, unguarded
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

pytestmark = [needs_emulator, pytest.mark.megatron(since="0.16")]

SHORT = JOB.but(sequence=16, steps=2)


@unguarded
def train_and_count():
    import npu_adapter
    from npu_adapter import emulator

    npu_adapter.apply("keep_scans")
    trainer = DeltaNet(SHORT)
    run, launches = trainer.run(SHORT.steps), []
    for switch in npu_adapter.undo, npu_adapter.apply:
        switch("keep_scans")
        emulator.reset_usage()
        trainer.run(1)
        launches.append(emulator.usage().launches["bmm"])
    return run, launches


@pytest.mark.feature("Gated delta net")
def test_it_trains_as_stock_in_fewer_launches():
    ((run, (recomputed, kept)),) = on_npu(train_and_count)
    assert_same_run(run, on_reference(hybrids.train, DeltaNet, SHORT)[0])
    assert kept < recomputed
