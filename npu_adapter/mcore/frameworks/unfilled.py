"""Finds the parameters that a converter's load leaves as they were."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from npu_adapter import log
from npu_adapter.errors import CheckpointError


@contextlib.contextmanager
def watched(parameters: Iterable[tuple[str, Tensor]]) -> Iterator[list[str]]:
    """Yield a list that afterwards names the parameters which nothing has written to.

    Converters write through ``.data``, which leaves no trace. So one element of each is NaN
    meanwhile, and gets its value back if it still is.
    """
    named = [(name, p) for name, p in parameters if _holds_values(p)]
    before = [_first(parameter).clone() for _, parameter in named]
    for _, parameter in named:
        _first(parameter).fill_(torch.nan)
    unfilled: list[str] = []
    try:
        yield unfilled
    finally:
        for (name, parameter), value in zip(named, before, strict=True):
            if _first(parameter).isnan():
                _first(parameter).copy_(value)
                unfilled.append(name)


def report(unfilled: list[str], source: str, *, are_initialized: bool) -> None:
    if not unfilled:
        return
    more = f" and {len(unfilled) - 5} more" if len(unfilled) > 5 else ""
    problem = f"Loading {source} gave no values to {', '.join(unfilled[:5])}{more}."
    if not are_initialized:
        raise CheckpointError(
            f"{problem} Either the checkpoint lacks them, or the converter does not know them. "
            "Check the checkpoint, or set perform_initialization to train them from scratch."
        )
    log.warn_once(f"{problem} They keep their first values.")


def _holds_values(parameter: Tensor) -> bool:
    is_local = not parameter.is_meta and not isinstance(parameter, DTensor)
    return is_local and parameter.is_floating_point() and parameter.numel() > 0


def _first(parameter: Tensor) -> Tensor:
    return parameter.detach()[(0,) * parameter.dim()]
