"""Reference: stock Megatron, given the same learning rate in its config."""

import pytest

from tests.support import gpt
from tests.support.checkpoints import without
from tests.support.errors import error_of
from tests.support.optimizers import fresh
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

UNSET = gpt.Job(steps=2, batch=2, optimizer={"lr": None})


def set_later(jobs):
    found = []
    for job in jobs:
        run = fresh(job, gpt.Trainer)
        for group in run.optimizer.param_groups:
            assert group["lr"] is None
            group["lr"] = 3e-3
        found.append(run.run(job.steps))
    return found


@pytest.mark.feature("An optimizer without a learning rate")
def test_a_rate_that_is_set_later_trains_alike():
    stock = on_reference(gpt.train, UNSET.but(optimizer={}))[0]
    for run in on_npu(set_later, [UNSET, UNSET.but(distributed_optimizer=True)])[0]:
        assert_same_run(run, stock)


def test_off_it_cannot_be_built():
    assert "NoneType" in on_npu(without, "unset_lr", error_of, gpt.Trainer, UNSET)[0]
