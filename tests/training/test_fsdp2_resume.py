"""Saving and resuming an FSDP2 run in Megatron's format, against the uninterrupted run."""

import pytest
import torch

from tests.support.fsdp import Toy, adam, load, save, train
from tests.support.ranks import compared_with, on_npu

pytestmark = pytest.mark.megatron(since="0.15")  # Earlier releases hold no uneven shards.


def cast_after_sharding(seed):
    from npu_adapter.parallel import build_mesh, parallelize

    mesh = build_mesh()
    model = parallelize(Toy(seed=seed).bfloat16(), mesh).float()
    return model, adam(model), mesh


def training_state(model, optimizer):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    from npu_adapter.checkpoint import to_megatron

    state = {"model": model.state_dict(), "optimizer": get_optimizer_state_dict(model, optimizer)}
    sharded = {
        "model": to_megatron(state["model"]),
        "optimizer": to_megatron(state["optimizer"], prefix="optimizer."),
    }
    return state, sharded


def train_and_save(folder):
    from npu_adapter.checkpoint import to_cpu

    model, optimizer, mesh = cast_after_sharding(seed=0)
    figures = train(model, mesh, range(2), optimizer)
    state, sharded = training_state(model, optimizer)
    save(sharded, folder)
    weights = to_cpu(state["model"])
    figures += train(model, mesh, range(2, 4), optimizer)
    return figures, weights, to_cpu(training_state(model, optimizer)[0])


def resume(folder):
    from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

    from npu_adapter.checkpoint import from_megatron, to_cpu, to_megatron

    model, optimizer, mesh = cast_after_sharding(seed=1)
    like = model.state_dict()
    model.load_state_dict(from_megatron(load(to_megatron(like), folder), like))
    weights_only = to_cpu(model.state_dict()), len(optimizer.state)

    model, optimizer, mesh = cast_after_sharding(seed=2)
    like, sharded = training_state(model, optimizer)
    restored = from_megatron(load(sharded, folder), like)
    model.load_state_dict(restored["model"])
    set_optimizer_state_dict(model, optimizer, restored["optimizer"])
    figures = train(model, mesh, range(2, 4), optimizer)
    return figures, weights_only, to_cpu(training_state(model, optimizer)[0])


@pytest.fixture(scope="module")
def straight_and_resumed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resume")
    return [on_npu(run, folder, world=2, deterministic=True)[0] for run in (train_and_save, resume)]


def test_a_bf16_model_cast_to_fp32_after_sharding_matches_the_unsharded_run(straight_and_resumed):
    straight, resumed = straight_and_resumed
    compared_with("unsharded torch on the CPU")
    unsharded = train(Toy().bfloat16().float(), steps=range(4))
    assert straight[0][:4] + resumed[0] == pytest.approx(unsharded, rel=1e-4)


def test_a_resume_with_optimizer_state_is_exact(straight_and_resumed):
    (figures, _, state), (resumed_figures, _, resumed) = straight_and_resumed
    assert resumed_figures == figures[4:]
    assert resumed["optimizer"].pop("param_groups") == state["optimizer"].pop("param_groups")
    torch.testing.assert_close(resumed, state, rtol=0, atol=0)


def test_a_restore_can_take_the_weights_only(straight_and_resumed):
    (_, saved, _), (_, (weights, optimizer_entries), _) = straight_and_resumed
    torch.testing.assert_close(weights, saved, rtol=0, atol=0)
    assert optimizer_entries == 0
