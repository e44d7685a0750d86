"""``npu_grouped_matmul``."""

from __future__ import annotations

from functools import partial

import torch
import torch_npu
from torch import Tensor

from npu_adapter.acceptance.comparison import bf16_noise, compare, margin, noise, same
from npu_adapter.acceptance.definition import check, probe
from npu_adapter.ops.grouped_matmul import grouped_matmul


@check(
    "npu_grouped_matmul in training, with an idle expert, on stacked and on separate weights",
    "grouped_matmul",
    cure="Leave out --moe-grouped-gemm too.",
    name="grouped_matmul",
)
def stacked_and_separate() -> str:
    counts = [17, 0, 40, 7]

    def reference(x: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([rows @ w for rows, w in zip(x.split(counts), weights, strict=True)])

    def as_linears(x: Tensor, weights: Tensor) -> Tensor:
        return grouped_matmul(x, [w.t().contiguous().t() for w in weights], counts)

    inputs = {"the input": noise(64, 128), "the weights": noise(4, 128, 96)}
    stacked = partial(grouped_matmul, counts=counts)
    return margin(compare(stacked, reference, inputs), compare(as_linears, reference, inputs))


@probe("npu_grouped_matmul writes zeros as the gradient of an idle expert")
def idle_expert() -> None:
    x, ends = bf16_noise(32, 64)[0], torch.tensor([16, 16, 32]).to("npu")
    # Freed at once, so that the result is likely to get memory that is not zero by chance.
    torch.ones(3, 64, 64, dtype=torch.bfloat16, device="npu")
    got = torch_npu.npu_grouped_matmul(
        [x.t()], [x], group_list=ends, split_item=3, group_type=2, group_list_type=0
    )[0][1]
    same("that gradient", got, torch.zeros_like(got))
