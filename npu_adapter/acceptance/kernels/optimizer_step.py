"""The foreach kernels, the fused AdamW, and torch's own."""

from __future__ import annotations

import torch

from npu_adapter.acceptance.comparison import close, margin, noise, same
from npu_adapter.acceptance.definition import check, expect
from npu_adapter.ops import half_state, optimizer_step
from npu_adapter.ops.fallback import KERNEL_DTYPES


@check("the foreach kernels take norms, scale and copy", "optimizer_step")
def multi_tensor_passes() -> str:
    tensors = [noise(size).to(dtype) for dtype in KERNEL_DTYPES for size in (1, 1000, 70001)]
    on_device = [tensor.to("npu") for tensor in tensors]
    wanted = torch.cat([tensor.double() for tensor in tensors]).norm()[None]
    errors = [close("the norm", optimizer_step.l2_norm(on_device), wanted, torch.float32)]
    optimizer_step.scale_into(on_device, on_device, 0.3)
    copies = [torch.empty_like(tensor, dtype=torch.bfloat16) for tensor in on_device]
    optimizer_step.scale_into(on_device, copies, 1)
    for tensor, scaled, copy in zip(tensors, on_device, copies, strict=True):
        errors.append(close("a scaled tensor", scaled, tensor.double() * 0.3, tensor.dtype))
        errors.append(close("its copy", copy, scaled, torch.bfloat16))
    return margin(*errors)


@check(
    "torch's AdamW takes the steps that it takes on the host",
    fix="No patch replaces this operator. Install the CANN that was released with your torch_npu.",
)
def adam() -> str:
    start, gradients = noise(1000) * 0.1, noise(3, 1000)
    moves = []
    for weight in start.to("npu"), start.double():
        optimizer = torch.optim.AdamW([weight], lr=0.1, weight_decay=0.1)
        for gradient in gradients:
            weight.grad = gradient.to(weight.device, weight.dtype)
            optimizer.step()
        moves.append(weight.cpu().double() - start)
    expect(moves[0].any(), "the weights did not move")
    return margin(close("the update", moves[0], moves[1], torch.float32))


@check("the fused AdamW takes the steps that torch's takes on the host", "optimizer_step")
def fused_adam() -> str:
    """As in the distributed optimizer, the tensors are slices that start at any address."""
    start, gradients = noise(70003) * 0.1, noise(3, 70003)
    wanted = start.double()
    reference = torch.optim.AdamW([wanted], lr=0.1, betas=(0.9, 0.95), weight_decay=0.1)
    weight, *moments = (t.to("npu") for t in (start, *torch.zeros(2, 70003)))
    settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.95, "weight_decay": 0.1, "eps": 1e-8}
    for count, gradient in enumerate(gradients, 1):
        wanted.grad = gradient.double()
        reference.step()
        columns = (t.split([1, 1001, 69001]) for t in (weight, gradient.to("npu"), *moments))
        rows = list(zip(*columns, strict=True))
        optimizer_step.adamw(rows, optimizer_step.step_count(count), **settings)
    return margin(close("the update", weight.cpu().double() - start, wanted - start, torch.float32))


@check("optimizer state in 16 bits keeps the host's bits", "optimizer_precision")
def state_in_16_bits() -> None:
    """The card reads floats as integers here, and must round as the host does."""
    master, moment = noise(70003), noise(70003) * 1e-12
    found = []
    for device in ("npu", "cpu"):
        weight, remainder, stored = (
            torch.empty(master.shape, dtype=dtype, device=device)
            for dtype in (torch.bfloat16, torch.int16, torch.float16)
        )
        scale = torch.ones(-(-len(moment) // half_state.BLOCK), device=device)
        half_state.split(master.to(device, copy=True), weight, remainder)
        half_state.narrow(moment.to(device, copy=True), stored, scale, step=2)
        found.append((weight, half_state.join(weight, remainder), half_state.widen(stored, scale)))
    for what, got, wanted in zip(("the weight", "its master", "a moment"), *found, strict=True):
        same(what, got, wanted)
