"""The matmul that adds a weight's gradient to ``main_grad``."""

from __future__ import annotations

import torch

from npu_adapter.acceptance.comparison import bf16_noise, close, margin, noise
from npu_adapter.acceptance.definition import check, probe
from npu_adapter.ops.fallback import KERNEL_DTYPES
from npu_adapter.ops.grad_accumulation import accumulate


@check(
    "weight gradients add up in main_grad",
    "grad_accumulation",
    cure="Pass --no-gradient-accumulation-fusion too.",
)
def grad_accumulation() -> str:
    errors = []
    for dtype in KERNEL_DTYPES:
        for buffer_dtype in dict.fromkeys([dtype, torch.float32]):
            x, dy = noise(64, 96).to(dtype), noise(64, 32).to(dtype)
            before = (noise(32, 96) * 8).to(buffer_dtype)
            # As in Megatron, it is a view into a larger buffer.
            main_grad = before.repeat(2, 1).to("npu")[32:]
            accumulate(x.to("npu"), dy.to("npu"), main_grad)
            wanted = before.double() + dy.double().t() @ x.double()
            errors.append(close("main_grad", main_grad, wanted, dtype))
    return margin(*errors)


@probe("a bf16 matmul can give an fp32 result")
def wide_matmul() -> None:
    x, on_host = bf16_noise(64, 64)
    got = torch.addmm(torch.ones(64, 64, device="npu"), x, x, out_dtype=torch.float32)
    close("the result", got, 1 + on_host @ on_host, torch.float32)
