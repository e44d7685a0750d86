"""``npu_grouped_matmul``."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from npu_adapter.acceptance.comparison import compare, margin, noise
from npu_adapter.acceptance.definition import check
from npu_adapter.ops.grouped_matmul import grouped_matmul


@check(
    "npu_grouped_matmul in training, with an idle expert, on stacked and on separate weights",
    "grouped_matmul",
    name="grouped_matmul",
)
def stacked_and_separate() -> str:
    counts = [17, 0, 40, 7]

    def reference(x: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([rows @ w for rows, w in zip(x.split(counts), weights, strict=True)])

    def as_linears(x: Tensor, weights: Tensor) -> Tensor:
        # Freed at once, so that the idle expert's gradient is not zero by chance.
        torch.ones_like(weights)
        return grouped_matmul(x, [w.t().contiguous().t() for w in weights], counts)

    inputs = {"the input": noise(64, 128), "the weights": noise(4, 128, 96)}
    stacked = partial(grouped_matmul, counts=counts)
    return margin(compare(stacked, reference, inputs), compare(as_linears, reference, inputs))
