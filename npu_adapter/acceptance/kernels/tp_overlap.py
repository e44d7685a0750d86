"""The matmuls of --tp-comm-overlap, fused and in pieces, over all ranks."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from npu_adapter.acceptance.comparison import close, margin, noise, same
from npu_adapter.acceptance.definition import check
from npu_adapter.acceptance.timings import Route, measure, size
from npu_adapter.ops.tp_overlap import DEFAULT_PIECES, gather_matmul, matmul_scatter, why_not_fused
from npu_adapter.parallel.collectives import start_gather, start_reduce_scatter


def _compare(pieces: int | None) -> str:
    """Each rank draws the same numbers, and takes its own."""
    group, rank, world = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    errors = []
    for dtype in (torch.bfloat16, torch.float16):
        x, w = noise(world, world * 18, 256).to(dtype), noise(world, 256, 72).to(dtype)
        own, wanted = x[rank].to("npu"), x.double()
        # Forward multiplies by a transposed weight, and backward by the weight itself.
        for weight, keep in (
            (w[rank].t().contiguous().to("npu").t(), False),
            (w[rank].to("npu"), True),
        ):
            product, gathered = gather_matmul(own, weight, group, pieces, keep=keep)
            whole = wanted.flatten(0, 1) @ w[rank].double()
            errors.append(close("the gathered product", product.view(-1, 72), whole, dtype))
            if gathered is not None:
                same("the gathered input", gathered, x.flatten(0, 1))
            share = (wanted @ w.double()).sum(0).chunk(world)[rank]
            got = matmul_scatter(own, weight, group, pieces)
            errors.append(close("the scattered product", got, share, dtype))
    return margin(*errors)


@check("all-gathers and reduce-scatters run in pieces beside matmuls", "tp_overlap", ranks=1)
def matmuls_in_pieces() -> str:
    return _compare(DEFAULT_PIECES)


@check(
    "npu_all_gather_base_mm and npu_mm_reduce_scatter_base",
    "tp_overlap",
    ranks=2,
    fix="Or keep the patch, and pass --tp-comm-overlap-pieces 4.",
)
def fused_matmuls() -> str:
    sample = torch.empty(256, 256, dtype=torch.bfloat16, device="npu")
    if reason := why_not_fused(sample, sample, dist.group.WORLD):
        return f"not used for these ranks, and so not tried: {reason}"
    return _compare(None)


@check(
    "the two linears of an MLP, forward, against no overlap",
    "tp_overlap",
    group="timings",
    ranks=2,
    relied_on=False,
)
def tp_overlap() -> str | dict[str, float]:
    group: Any = dist.group.WORLD
    tokens, hidden, inner = (size(real) for real in (4096, 4096, 12288))
    ones = partial(torch.ones, dtype=torch.bfloat16, device="npu")
    x = ones(tokens // group.size(), hidden)
    up, down = ones(inner // group.size(), hidden).t(), ones(hidden, inner // group.size()).t()

    def overlapped(pieces: int | None) -> None:
        y = gather_matmul(x, up, group, pieces)[0]
        matmul_scatter(y.view(-1, y.shape[-1]), down, group, pieces)

    routes: dict[str, Route] = {
        "kernel_ms": partial(overlapped, None),
        **{f"{pieces}_pieces_ms": partial(overlapped, pieces) for pieces in (2, 4, 8)},
        "replaced_ms": lambda: start_reduce_scatter(
            start_gather(x, group, 0)() @ up @ down, group, 0
        )(),
    }
    return measure(routes)
