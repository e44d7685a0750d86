"""The device's random generator, as recomputation and checkpoints use it."""

from __future__ import annotations

import struct

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from npu_adapter.acceptance.comparison import same
from npu_adapter.acceptance.definition import check, expect
from npu_adapter.forwarding import rng
from npu_adapter.parallel.context.dropout import own_dropout_stream

_COUNT = 20000
_NO_REPLAY = (
    "Train without dropout until it is mended: neither recomputation nor a resume is exact."
)


def _draw() -> Tensor:
    normal, uniform = torch.randn(_COUNT, device="npu"), torch.rand(_COUNT, device="npu")
    kept = functional.dropout(torch.ones(_COUNT, device="npu"), 0.25)
    return torch.stack([normal, uniform, kept]).cpu()


@check("a restored state repeats the numbers, and only it does", "rng_state", fix=_NO_REPLAY)
def replay() -> None:
    state, on_host = rng.get_state(), torch.get_rng_state()
    first, second = _draw(), _draw()
    expect((first != second).any(1).all(), "two draws in a row are equal")
    same("the host's generator", torch.get_rng_state(), on_host)
    rng.set_state(state)
    same("the repeated draw", _draw(), first)


@check("randn, rand and dropout have the right mean and spread", "rng_state", fix=_NO_REPLAY)
def distributions() -> None:
    found = torch.stack(torch.std_mean(_draw(), 1))
    wanted = torch.tensor([[1, 12**-0.5, 3**-0.5], [0, 0.5, 1]])
    expect(((found - wanted).abs() < 0.05 * wanted[0]).all(), f"spreads, means: {found.tolist()}")


@check("a state is a seed and an offset of 8 bytes each, as on CUDA", "rng_state", fix=_NO_REPLAY)
def state_layout() -> None:
    torch_npu.npu.manual_seed(2**40 + 7)
    start = torch.tensor(list(struct.pack("<QQ", 2**40 + 7, 0)), dtype=torch.uint8)
    same("the state after seeding", rng.get_state(), start)
    first = _draw()
    torch_npu.npu.manual_seed(1)
    rng.set_state(start)
    same("the draw from a state that was written by hand", _draw(), first)


@check("context-parallel ranks get different dropout masks", "context_parallel")
def own_streams() -> None:
    state, draws = rng.get_state(), []
    for rank in 0, 1, 0:
        rng.set_state(state)
        with own_dropout_stream(rank):
            draws.append(_draw())
    expect((draws[0] != draws[1]).any(1).all(), "two ranks draw the same numbers")
    same("one rank's repeated draw", draws[2], draws[0])
