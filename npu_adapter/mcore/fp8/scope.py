"""Whether linears run in FP8 at this moment: what TransformerEngine's ``fp8_autocast`` says."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from npu_adapter.mcore.fp8 import delayed
from npu_adapter.patching.in_call import swapped


class Recipe(NamedTuple):
    name: str
    forward: torch.dtype
    backward: torch.dtype
    #: Only for delayed scaling.
    history: delayed.Rule | None

    @classmethod
    def of(cls, config: Any) -> Recipe:
        name = getattr(config.fp8_recipe, "value", config.fp8_recipe)
        backward = torch.float8_e5m2 if config.fp8 == "hybrid" else torch.float8_e4m3fn
        rule = delayed.Rule.of(config) if name == "delayed" else None
        return cls(name, torch.float8_e4m3fn, backward, rule)


@dataclass(eq=False)
class Pass:
    """The outermost context.

    Attributes:
        trains: Gradients were enabled at its start, and so a backward pass is to come.
        tables: The tables of delayed scaling that it has used.
        places: The order in which its layers first ran.
        first: The first layer that will have a backward pass, and so the last to have it.
    """

    trains: bool
    tables: dict[delayed.Tables, None] = field(default_factory=dict)
    places: dict[Any, int] = field(default_factory=dict)
    first: Any = None

    def note(self, layer: Any, has_backward: bool) -> None:
        """A frozen layer shows that it has one only when it is recomputed, after later layers."""
        place = self.places.setdefault(layer, len(self.places))
        if has_backward and (self.first is None or place < self.places[self.first]):
            self.first = layer


class _Now:
    """Not per thread: recomputation runs in autograd's."""

    def __init__(self) -> None:
        self.recipe: Recipe | None = None
        self.outermost: Pass | None = None
        #: In recomputation, each table's scales as the forward pass had them.
        self.replayed: dict[delayed.Table, delayed.Scales] | None = None
        self.has_run = False


now = _Now()


@contextlib.contextmanager
def entered(recipe: Recipe | None) -> Iterator[None]:
    """With None, linears run in their parameters' precision."""
    is_outermost = now.outermost is None
    current = now.outermost or Pass(torch.is_grad_enabled())
    with swapped(now, recipe=recipe, outermost=current):
        yield
    if is_outermost and current.trains:
        for tables in current.tables:
            tables.forward.update()


def recomputable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Bind `function` to this context. Later calls use the first one's scales, and record none."""
    recipe, outermost, replayed = now.recipe, now.outermost, now.replayed
    assert outermost is not None

    @functools.wraps(function)
    def bound(*args: Any, **kwargs: Any) -> Any:
        nonlocal replayed
        with swapped(now, recipe=recipe, outermost=outermost, replayed=replayed):
            result = function(*args, **kwargs)
        if replayed is None:
            replayed = {tables.forward: tables.forward.scales for tables in outermost.tables}
        return result

    return bound
