"""What the tests of the fused kernels share."""

import functools

import pytest
import torch

from tests.support.gpt import start_megatron, train
from tests.support.moe import operators_of
from tests.support.rank import device, megatron_release
from tests.support.ranks import has_npu, on_npu, on_reference
from tests.support.releases import release_of

F32, BF16 = torch.float32, torch.bfloat16
#: As a share of the reference's largest element. bf16 rounds to 1 part in 256 at every step.
TOLERANCE = {F32: 1e-5, BF16: 2e-2}

needs_emulator = pytest.mark.skipif(has_npu(), reason="about the emulator, and this host has NPUs")


def unguarded(function):
    """For a rank's function that counts a kernel's own cost in its first calls."""

    @functools.wraps(function)
    def paused(*args):
        from npu_adapter.ops import guard

        with guard.paused():
            return function(*args)

    return paused


def sample(*shape):
    """Normal numbers from the CPU's generator, rounded so that bf16 holds them exactly."""
    return (torch.randn(shape) * 16).round().clamp(-64, 64) / 16


def hidden(*shape):
    """A random mask that leaves every query its first key."""
    mask = torch.rand(shape) < 0.4
    mask[..., 0] = False
    return mask


def leaf(tensor, dtype=F32):
    return tensor.to(device(), dtype, copy=True).requires_grad_()


def with_gradients(output, *leaves):
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(BF16)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad.to(output))]


def distance(found, wanted):
    """The worst error in a list of tensors, as a share of each one's largest element."""
    errors = []
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.shape == theirs.shape
        ours, theirs = ours.cpu().double(), theirs.cpu().double()
        if theirs.numel():
            errors.append((ours - theirs).abs().max() / theirs.abs().max())
    return torch.stack(errors).max().item() if errors else 0.0


class Parity:
    """Named cases of `run(dtype, **case)`, in one call on each side. `since` bounds a case."""

    def __init__(self, run, cases):
        self.run, self.cases, self.sides = run, cases, None
        self.each = pytest.mark.parametrize(
            ("name", "dtype"),
            [
                pytest.param(name, dtype, marks=pytest.mark.megatron(since=case.get("since")))
                for name, case in cases.items()
                for dtype in TOLERANCE
            ],
            ids=str,
        )

    def check(self, name, dtype):
        """Assert that a case matches stock Megatron, and return the operators that ours ran."""
        if self.sides is None:
            self.sides = [
                side(_run_all, self.run, self.cases)[0] for side in (on_npu, on_reference)
            ]
        (ours, operators), (stock, _) = (side[name, dtype] for side in self.sides)
        assert [t.dtype for t in ours] == [t.dtype for t in stock]
        assert distance(ours, stock) < TOLERANCE[dtype]
        return operators


def _run_all(run, cases):
    start_megatron()
    results = {}
    for name, case in cases.items():
        if megatron_release() >= release_of(case.pop("since", "0.0")):
            for dtype in TOLERANCE:
                results[name, dtype] = operators_of(functools.partial(run, dtype, **case))
    return results


def traced_training(job):
    return operators_of(train, job)
