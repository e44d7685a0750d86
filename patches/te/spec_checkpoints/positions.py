"""Refuses optimizer state that is saved by position, beside weights of the other layer spec.

The two specs order their parameters differently, and many have the same shape. Only the weights
that come with such a state show its order. They may be loaded before it or after it, so whichever
load comes first is remembered until an optimizer steps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from npu_adapter.errors import CheckpointError
from npu_adapter.mcore.optimizer.templates import BY_NAME
from npu_adapter.mcore.optimizer.torch_state import model_parameters
from npu_adapter.patching import Original

# For each model, where its parameters lay among the other spec's weights. They go by `id`.
_places: WeakKeyDictionary[nn.Module, dict[int, int]] = WeakKeyDictionary()
# For each optimizer, the rows of parameters within which its state was loaded by position.
_rows: WeakKeyDictionary[Any, list[list[int]]] = WeakKeyDictionary()


@functools.cache
def _forget_at_each_step() -> None:
    def forget(*_: Any) -> None:
        if _places or _rows:
            _places.clear()
            _rows.clear()

    register_optimizer_step_post_hook(forget)


def weights_arrive(model: nn.Module, in_saved_order: Iterable[Tensor] | None) -> None:
    """None for weights of this model's own spec."""
    _places.pop(model, None)
    if in_saved_order is not None:
        places = {id(param): place for place, param in enumerate(in_saved_order)}
        for rows in _rows.values():
            _check(places, rows)
        _forget_at_each_step()
        _places[model] = places


def _check(places: dict[int, int], rows: list[list[int]]) -> None:
    for row in rows:
        order = [places[param] for param in row if param in places]
        if order != sorted(order):
            raise CheckpointError(
                "Cannot load the optimizer's state with these weights: another layer spec saved "
                "them, and the state goes by the position of each parameter, which differs. Load "
                "the weights alone (--no-load-optim), or with the --transformer-impl and "
                "--moe-grouped-gemm that saved them, and then save as torch_dist."
            )


def _load(optimizer: Any, rows: list[list[int]], load: Callable[[], Any]) -> Any:
    for places in _places.values():
        _check(places, rows)
    result = load()
    _forget_at_each_step()
    _rows[optimizer] = rows
    return result


def load_numbered(original: Original, self: Any, state_dict: Any) -> Any:
    """Around ``load_state_dict`` of the optimizers that hold whole parameters."""
    if not self.optimizer or state_dict.get("optimizer", state_dict).get(BY_NAME):
        return original(self, state_dict)
    rows = [list(map(id, group)) for group in model_parameters(self)]
    return _load(self, rows, functools.partial(original, self, state_dict))


def load_gathered(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Around the distributed optimizer's load of flat buffers, which are filled from the end."""
    rows = [[id(param) for param in reversed(buffer.param_index_map)] for buffer in self.buffers]
    return _load(self, rows, functools.partial(original, self, *args, **kwargs))
