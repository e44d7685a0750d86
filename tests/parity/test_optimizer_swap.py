"""Reference: the same job with its state on the device, stock Megatron, the uninterrupted run."""

import pytest
import torch

from tests.support.checkpoints import BY_BUCKET, BY_MODEL, OFFLOAD, assert_same, members
from tests.support.errors import error_of
from tests.support.kernels import needs_emulator
from tests.support.optimizers import (
    PLAIN,
    aware,
    footprint,
    fresh,
    moves_between,
    resumes_exactly,
    swapping,
    trained,
)
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import syncs_of_a_step

FP32 = PLAIN.but(dtype=torch.float32)
EXPERTS = PLAIN.but(config={"num_moe_experts": 2, "expert_model_parallel_size": 2})
HALF = aware(exp_avg_dtype=torch.bfloat16, exp_avg_sq_dtype=torch.float16)


def with_and_without(jobs):
    return [(trained(swapping(job)), trained(job)) for job in jobs]


@pytest.mark.feature("--swap-optimizer")
@pytest.mark.deterministic
def test_it_takes_the_same_steps_bit_for_bit():
    (stock,) = on_reference(trained, FP32)
    for pairs in on_npu(with_and_without, [FP32, EXPERTS, HALF], world=2):
        for found, expected in pairs:
            assert_same(found, expected)
        for measure in ("losses", "grad_norms"):
            assert pairs[0][0][measure] == pytest.approx(stock[measure], rel=1e-4)


def checkpoints(folder):
    resumes_exactly(swapping(), folder / "a", BY_BUCKET)
    resumes_exactly(swapping(HALF), folder / "b", BY_MODEL)
    return moves_between(swapping(), PLAIN, folder / "c")


@pytest.mark.slow
@pytest.mark.deterministic
def test_it_resumes_exactly_also_without_the_flag(tmp_path):
    ((straight, resumed),) = on_npu(checkpoints, tmp_path)
    assert resumed == straight


def footprints():
    return [footprint(swapping(swap_optimizer_times=times)) for times in (16, 4)]


@needs_emulator
def test_only_weights_and_gradients_stay_and_the_host_does_not_wait():
    for (resting, above, syncs), times in zip(on_npu(footprints)[0], (16, 4), strict=True):
        assert resting == pytest.approx(6, abs=0.3) and syncs == syncs_of_a_step()
        assert above == pytest.approx(12 / times, rel=0.25)


def places(run):
    states = members(run.optimizer)[0].optimizer.state.values()
    tensors = [state[name] for state in states for name in state.keys() - {"step"}]
    return {"pinned" if t.is_cpu and t.is_pinned() else t.device.type for t in tensors}


def offloaded_and_loaded_back(job):
    """The two calls of verl and of ms-swift, which ask the optimizer to place its own state."""
    run = fresh(job)
    run.run(1)
    adam = members(run.optimizer)[0].optimizer
    for state in adam.state.values():
        state.update({name: tensor.to("cpu") for name, tensor in state.items()})
    adam._move_new_state_to_right_device()
    return places(run)


def after_each_offload():
    return offloaded_and_loaded_back(swapping()), offloaded_and_loaded_back(aware())


def test_the_end_of_a_frameworks_offload_leaves_swapped_state_on_the_host():
    assert on_npu(after_each_offload) == [({"pinned"}, {"npu"})]


def moved_by_a_framework():
    """As verl does: to the device before a step, and to pageable memory after it."""
    run = fresh(swapping())
    losses = run.run(1)["losses"]
    for device in ("npu", "cpu"):
        torch.npu.synchronize()
        for state in members(run.optimizer)[0].optimizer.state.values():
            state["exp_avg"] = state["exp_avg"].to(device)
        losses += run.run(1)["losses"]
        assert places(run) == {"pinned"}
    found = losses, run.weights()
    expected = trained(PLAIN)
    assert_same(found, (expected["losses"], expected["weights"]))


@pytest.mark.deterministic
def test_a_framework_may_move_the_state():
    on_npu(moved_by_a_framework)


def refusals():
    jobs = [
        swapping(PLAIN.but(distributed_optimizer=False)),
        swapping(PLAIN.but(optimizer=OFFLOAD)),
        swapping(swap_optimizer_times=0),
    ]
    return [error_of(fresh, job) for job in jobs]


def test_what_cannot_work_is_refused_at_the_start():
    fixes = ("--use-distributed-optimizer", "Give only one", "--swap-optimizer-times is 0")
    for error, fix in zip(on_npu(refusals)[0], fixes, strict=True):
        assert fix in error
