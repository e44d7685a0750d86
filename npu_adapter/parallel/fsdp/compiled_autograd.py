"""Compiled autograd for a model under FSDP2.

The compiled backward pass drops the callback in which FSDP2 reduces the root's gradients. Left at
that, each rank would go on with its own, and nothing would fail.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from npu_adapter import torch_compat
from npu_adapter.parallel.fsdp.blocks import Backend, check_backend

# Not in the closure below, which torch caches and may reuse for another model.
_models: list[nn.Module] = []


@contextmanager
def compiled_backward(model: nn.Module, backend: Backend) -> Iterator[None]:
    check_backend(backend, "compiled_autograd")

    def compiler(graph: Any) -> Any:
        compiled = torch.compile(graph, backend=backend)

        def backward(*args: Any) -> Any:
            gradients = compiled(*args)
            _finish_reductions()
            return gradients

        return backward

    _models.append(model)
    try:
        with torch_compat.compiled_autograd(compiler):
            yield
    finally:
        _models.pop()


@torch.no_grad()
def _finish_reductions() -> None:
    for module in (module for model in _models for module in model.modules()):
        if isinstance(module, FSDPModule):
            torch_compat.finish_backward(module)
