"""Keeps parameters out of the results of a recomputed function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn


def forward(original: Callable[..., Any], ctx: Any, run_function: Any, *args: Any) -> Any:
    def run(*inputs: Any) -> Any:
        outputs = run_function(*inputs)
        if not isinstance(outputs, tuple):
            return outputs
        return tuple(x.clone() if isinstance(x, nn.Parameter) else x for x in outputs)

    return original(ctx, run, *args)
