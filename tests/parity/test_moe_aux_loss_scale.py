"""Reference: stock Megatron on one rank, whose routers' losses are means over its tokens."""

import pytest

from tests.support.auxiliary_losses import (
    PER_TOKEN,
    RELEASE,
    assert_as_on_one_rank,
    routed,
    train_each,
)
from tests.support.checkpoints import without
from tests.support.ranks import on_npu


def over_tensor_ranks(job):
    return job.but(tp=2).given(sequence_parallel=True)


@pytest.mark.feature("Routers' losses in every layout")
def test_the_routers_losses_weigh_the_same_in_every_layout():
    plain, by_sequence = routed("aux_loss"), routed("seq_aux_loss")
    pairs = [
        (over_tensor_ranks(plain).given(**PER_TOKEN), plain),
        (by_sequence.given(context_parallel_size=2, **PER_TOKEN), by_sequence),
    ]
    pairs.append((plain.given(context_parallel_size=2), plain))
    if RELEASE >= (0, 16):
        padded = by_sequence.but(counted=(0, 11), padded=True)
        pairs.append((over_tensor_ranks(padded).given(**PER_TOKEN), padded))
    assert_as_on_one_rank(pairs)


@pytest.mark.megatron(until="0.18")
@pytest.mark.slow
def test_off_tensor_parallelism_shrinks_the_routers_gradient():
    job = over_tensor_ranks(routed("aux_loss", moe_aux_loss_coeff=100.0)).but(steps=1)
    jobs = [each.but(optimizer={"clip_grad": 0.0}) for each in (job, job.given(**PER_TOKEN))]
    (_, right), (_, wrong) = on_npu(without, "moe_aux_loss_scale", train_each, jobs, world=2)[0]
    assert float(wrong[0].norm() / right[0].norm()) == pytest.approx(0.5, abs=0.05)
