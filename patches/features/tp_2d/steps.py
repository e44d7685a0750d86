"""Stops an optimizer's step that would be wrong for a 2D model, in a loop of any kind."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.tp_2d.shards import Sharded2D

# Optimizers that step each element on its own, and wrappers whose inner one is checked in turn.
_ELEMENTWISE = re.compile("adam|adagrad|adadelta|sgd|prop|lion|hybriddevice|zeroredundancy", re.I)

# For each block that has run backward: whether its gradients still await their sums.
_is_incomplete: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()
# Megatron's distributed optimizer steps shards, which do not lead back to a model.
_models: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()


def watch_backward(block: nn.Module, _: Any, output: Any) -> None:
    """A forward hook."""
    if isinstance(output, Tensor) and output.requires_grad:
        _check_each_step()
        output.register_hook(lambda _: _is_incomplete.__setitem__(block, True))


def mark_complete(chunks: Iterable[nn.Module]) -> None:
    _is_incomplete.update({m: False for c in chunks for m in c.modules() if m in _is_incomplete})


def watch_optimizer(optimizer: Any, chunks: list[nn.Module]) -> None:
    for member in getattr(optimizer, "chained_optimizers", [optimizer]):
        if member.optimizer is not None:
            _models[member.optimizer] = {id(m) for chunk in chunks for m in chunk.modules()}


def refuse_optimizer(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"2D tensor parallelism (tp_2d) does not work with the optimizer {name}: it may need whole "
        "rows or columns of a weight. Use Adam or SGD, or turn off tp_2d."
    )


@functools.cache
def _check_each_step() -> None:
    register_optimizer_step_pre_hook(_check_step)


def _check_step(optimizer: Any, *_: Any) -> None:
    name = type(optimizer).__name__
    for block, is_incomplete in _is_incomplete.items():
        if not _ELEMENTWISE.search(name) and _steps(optimizer, block, block.parameters()):
            raise refuse_optimizer(name)
        if is_incomplete and (copies := _copies(block)) and _steps(optimizer, block, copies):
            raise UnsupportedError(
                "With tp_2d, each rank has only its part of the gradients of norms and biases "
                "until Megatron's finalize_model_grads has run. Call it after the last backward "
                "pass of each step, or set config.finalize_model_grads_func."
            )


def _steps(optimizer: Any, block: nn.Module, parameters: Iterable[Tensor]) -> bool:
    if optimizer in _models:
        return id(block) in _models[optimizer]
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
    return any(id(p) in stepped or id(getattr(p, "main_param", p)) in stepped for p in parameters)


def _copies(block: nn.Module) -> list[Tensor]:
    return [
        getattr(module, name)
        for module in block.modules()
        if isinstance(module, Sharded2D)
        for name, layout in module.layouts.items()
        if layout.copies and layout.copies.size > 1 and getattr(module, name).requires_grad
    ]
