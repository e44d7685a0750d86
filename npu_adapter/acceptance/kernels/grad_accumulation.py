"""The matmul that adds a weight's gradient to ``main_grad``."""

from __future__ import annotations

from itertools import product
from typing import Any

import torch

from npu_adapter.acceptance.comparison import bf16_noise, close, margin, noise
from npu_adapter.acceptance.definition import check, probe
from npu_adapter.ops.fallback import KERNEL_DTYPES
from npu_adapter.ops.grad_accumulation import accumulate, accumulate_grouped

_HOW: dict[str, Any] = {
    "patch": "grad_accumulation",
}


@check("weight gradients add up in main_grad", **_HOW)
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


@check("npu_grouped_matmul_add_ with idle experts, in one block and apart", **_HOW)
def expert_grad_accumulation() -> str:
    errors, counts = [], [0, 17, 0, 300, 7]
    for dtype, step in product((torch.bfloat16, torch.float16), (1, -1)):
        x, dy = noise(sum(counts), 264).to(dtype), noise(sum(counts), 136).to(dtype)
        wanted = noise(len(counts) + 2, 136, 264).double()
        buffer = wanted.float().to("npu")
        accumulate_grouped(x.to("npu"), dy.to("npu"), buffer[1:-1].unbind()[::step], counts)
        parts = zip(x.double().split(counts), dy.double().split(counts), strict=True)
        for total, (rows, gradient) in zip(wanted[1:-1].unbind()[::step], parts, strict=True):
            total += gradient.t() @ rows
        errors.append(close("the gradient buffer", buffer, wanted, torch.float32))
    return margin(*errors)


@check("npu_grouped_matmul_add_ for a vocabulary of more than 65535", **_HOW)
def wide_grad_accumulation() -> str:
    (x, x_on_host), (dy, dy_on_host) = bf16_noise(16, 16), bf16_noise(16, 65536 + 128)
    main_grad = torch.ones(dy.shape[1], 16, device="npu")
    accumulate(x, dy, main_grad)
    return margin(close("main_grad", main_grad, 1 + dy_on_host.t() @ x_on_host, torch.float32))


@probe("a bf16 matmul can give an fp32 result")
def wide_matmul() -> None:
    x, on_host = bf16_noise(64, 64)
    got = torch.addmm(torch.ones(64, 64, device="npu"), x, x, out_dtype=torch.float32)
    close("the result", got, 1 + on_host @ on_host, torch.float32)
