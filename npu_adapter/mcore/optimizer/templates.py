"""An optimizer's sharded state dict that is about to be filled by a load."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject

Keys = tuple[Any, ...]

# Never saved. A sharded load takes the groups' settings from the checkpoint, in its order, but
# their parameters from the running job, in this one's.
BY_NAME = "parameters_in_live_order"


class Mark(LocalNonpersistentObject):
    """Leads from a template to its optimizer. It is loaded as None."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(None)
        self.optimizer = optimizer


def unmarked(key: str, template: Any) -> tuple[Any, list[tuple[Keys, dict[Any, Any], Any]]]:
    """The template without the marks of this key, and the path, part and optimizer of each."""
    if any(holders_of(key, template)):
        template = dict_list_map_outplace(lambda value: value, template)
    parts = list(holders_of(key, template))
    return template, [(path, part, part.pop(key).optimizer) for path, part in parts]


def holders_of(key: str, node: Any, path: Keys = ()) -> Iterator[tuple[Keys, dict[Any, Any]]]:
    """The outermost dicts that have this key."""
    if isinstance(node, dict) and key in node:
        yield path, node
    elif isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from holders_of(key, child, (*path, name))


def detach(template: Any, optimizer: Any) -> None:
    """Point a sharded state dict that is about to be filled at host copies of the live tensors.

    Megatron would read straight into the optimizer, and only then see whether the checkpoint fits.
    """
    tensors = [param for group in optimizer.param_groups for param in group["params"]]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    live = {t.untyped_storage().data_ptr() for t in tensors if isinstance(t, torch.Tensor)}
    for entry in nested_values(template):
        data = None if isinstance(entry, torch.Tensor) else getattr(entry, "data", None)
        if isinstance(data, torch.Tensor) and data.untyped_storage().data_ptr() in live:
            entry.data = data.detach().to("cpu", copy=True)
