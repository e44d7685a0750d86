"""Checkpoints go to and from stock Megatron, and from one layout to another."""

import functools
import sys

import pytest
import torch

from tests.support.checkpoints import (
    BY_BUCKET,
    BY_MODEL,
    OnGpuCluster,
    Resumable,
    assert_same,
    resume,
    save_midway,
    steps_in,
)
from tests.support.gpt import Job, train
from tests.support.ranks import compared_with, on_npu, on_reference

pytestmark = pytest.mark.slow

REPLICATED = Job(batch=2)
SHARDED = REPLICATED.but(distributed_optimizer=True)


def tensors_of(state):
    """Without the step counters, which FusedAdam keeps elsewhere."""
    moments = {
        place: {name: value for name, value in entry.items() if name != "step"}
        for place, entry in state["optimizer"].items()
    }
    return state["weights"], moments


def assert_continues(resumed, straight):
    for ours, theirs in zip(resumed, straight, strict=True):
        assert_same(tensors_of(ours["start"]), tensors_of(theirs["start"]))
        assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-4)


def resume_in_stock(*args):
    result = resume(*args)
    assert not {"npu_adapter", "torch_npu"} & set(sys.modules)
    return result


# Without Apex, stock Megatron resumes only the replicated optimizers.
EXCHANGES = [
    pytest.param(2, SHARDED, BY_MODEL, OnGpuCluster, id="sharded by model"),
    pytest.param(2, SHARDED, BY_BUCKET, OnGpuCluster, id="sharded by bucket"),
    pytest.param(1, SHARDED, "torch", OnGpuCluster, id="sharded torch"),
    pytest.param(1, REPLICATED, None, Resumable, id="replicated"),
    pytest.param(1, REPLICATED, "torch", Resumable, id="replicated torch"),
]
FROM_FUSED_ADAM = pytest.param(1, REPLICATED, None, OnGpuCluster, id="replicated FusedAdam")


@pytest.mark.parametrize(("world", "job", "sharding", "stock"), [*EXCHANGES, FROM_FUSED_ADAM])
def test_from_stock_megatron(world, job, sharding, stock, tmp_path):
    straight = on_reference(save_midway, job, tmp_path, sharding, 3, 2, stock, world=world)
    resumed = on_npu(resume, job, tmp_path, sharding, world=world)
    assert_continues(resumed, straight)
    assert steps_in(resumed[0]["end"]["optimizer"]) == {5}


@pytest.mark.parametrize(("world", "job", "sharding", "stock"), EXCHANGES)
def test_to_stock_megatron(world, job, sharding, stock, tmp_path):
    straight = on_npu(save_midway, job, tmp_path, sharding, world=world)
    resumed = on_reference(resume_in_stock, job, tmp_path, sharding, 2, stock, world=world)
    assert_continues(resumed, straight)


@pytest.mark.parametrize("sharding", [BY_BUCKET, BY_MODEL, "torch"])
def test_it_opens_without_the_adapter_and_names_none_of_its_classes(sharding, tmp_path):
    # The loss scale is the one tensor that is pickled inside an object.
    job = SHARDED.but(dtype=torch.float16, batch=1)
    (straight,) = on_npu(save_midway, job, tmp_path, sharding, 1, 1)
    (opened,) = on_reference(resume_in_stock, job, tmp_path, sharding, 1, OnGpuCluster)
    assert_same(tensors_of(opened["start"]), tensors_of(straight["start"]))
    for file in tmp_path.iterdir():
        contents = file.read_bytes().replace(bytes(tmp_path), b"")
        assert b"npu_adapter" not in contents and b"torch_npu" not in contents, file


@functools.cache
def five_straight_steps():
    return on_reference(train, REPLICATED.but(steps=5))[0]["losses"]


def layout(world, job=SHARDED, **sizes):
    return world, job.but(**sizes)


RESHARDINGS = [
    pytest.param(layout(2, tp=2), layout(2, pp=2), BY_MODEL, id="tp2 to pp2"),
    pytest.param(layout(4, tp=2, pp=2), layout(2), BY_MODEL, id="tp2 pp2 to dp2"),
    pytest.param(layout(1), layout(4, tp=2), BY_MODEL, id="one rank to tp2 dp2"),
    pytest.param(layout(2, REPLICATED, pp=2), layout(2, REPLICATED, tp=2), None, id="replicated"),
    pytest.param(layout(2), layout(1), "dp_zero_gather_scatter", id="gathered dp2 to dp1"),
]


@pytest.mark.parametrize(("saving", "loading", "sharding"), RESHARDINGS)
def test_resharding(saving, loading, sharding, tmp_path):
    on_npu(save_midway, saving[1], tmp_path, sharding, 3, 1, world=saving[0])
    for rank in on_npu(resume, loading[1], tmp_path, sharding, world=loading[0]):
        assert rank["losses"] == pytest.approx(five_straight_steps()[3:], abs=1e-4)
        assert steps_in(rank["end"]["optimizer"]) == {5}


def moments_by_group(ranks):
    """Shards differ with the layout, but the sorted values of a group do not."""
    values = {}
    for rank in ranks:
        for place, entry in rank["start"]["optimizer"].items():
            for name in {"exp_avg", "exp_avg_sq"} & set(entry):
                values.setdefault((place[1], name), []).append(entry[name])
    return {key: torch.cat(parts).sort().values for key, parts in values.items()}


@pytest.mark.parametrize("sharding", [BY_MODEL, BY_BUCKET])
def test_saved_on_two_replicas_and_loaded_on_one(sharding, tmp_path):
    compared_with("the uninterrupted run")
    straight = on_npu(save_midway, SHARDED, tmp_path, sharding, world=2)
    resumed = on_npu(resume, SHARDED, tmp_path, sharding)
    assert len(moments_by_group(straight)) == 4
    assert_same(moments_by_group(resumed), moments_by_group(straight))
    assert resumed[0]["losses"] == pytest.approx(straight[0]["losses"], abs=1e-5)


def save_steps_as(kind, job, folder):
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    def state_dict(self, plain=DistributedOptimizer.state_dict):
        state = plain(self)
        for group in state["optimizer"]["param_groups"]:
            group["step"] = kind(group["step"])
        return state

    DistributedOptimizer.state_dict = state_dict
    return save_midway(job, folder, "torch")


@pytest.mark.parametrize("kind", [int, torch.tensor], ids=["int", "tensor"])
@pytest.mark.parametrize("experts", [False, True], ids=["two groups", "dense and experts"])
@pytest.mark.deterministic
def test_three_steps_and_two_are_five(experts, kind, tmp_path):
    compared_with("the uninterrupted run")
    config = {"num_moe_experts": 2, "expert_model_parallel_size": 2} if experts else {}
    job, world = SHARDED.but(config=config), 1 + experts
    straight = on_npu(save_steps_as, kind, job, tmp_path, world=world)
    resumed = on_npu(resume, job, tmp_path, "torch", world=world)
    assert_same(resumed, straight)
    state = resumed[0]["end"]["optimizer"]
    assert steps_in(state) == {5}
    assert (0, 1) in state and ((1, 0) in state) == experts
