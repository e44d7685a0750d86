"""What the tests of the fused kernels share."""

import pytest
import torch

from tests.support.gpt import train
from tests.support.moe import operators_of
from tests.support.rank import device
from tests.support.ranks import has_npu

F32, BF16 = torch.float32, torch.bfloat16
#: As a share of the reference's largest element. bf16 rounds to 1 part in 256 at every step.
TOLERANCE = {F32: 1e-5, BF16: 2e-2}

needs_emulator = pytest.mark.skipif(has_npu(), reason="about the emulator, and this host has NPUs")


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


def traced_training(job):
    return operators_of(train, job)


def assert_same_run(ours, stock, tolerance=1e-4):
    for name in ("losses", "grad_norms"):
        assert ours[name] == pytest.approx(stock[name], rel=tolerance), name
