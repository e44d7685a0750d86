"""Makes "cuda" and "npu" one name at run time.

Translated code meets both: its own literals and torch's devices say "npu", while command lines and
config files still say "cuda".
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch


def to_npu(value: Any) -> Any:
    """Return the NPU's spelling of a CUDA device, and anything else as it is."""
    if isinstance(value, torch.device):
        return torch.device("npu", value.index) if value.type == "cuda" else value
    return _respelled(value, "cuda", "npu") if isinstance(value, str) and "cuda" in value else value


def as_cuda(value: Any) -> Any:
    """Return the text that a GPU host would have in place of an NPU's name."""
    return _respelled(value, "npu", "cuda")


def either(container: Any) -> Any:
    """A mapping that finds a device's key under either name. Anything else stays as it is."""
    return _EitherKey(container) if isinstance(container, Mapping) else container


def among(container: Any) -> Any:
    """The right side of ``in``, which then finds a device under either name."""
    return _Among(container)


def by_either_name(function: Callable[..., Any]) -> Callable[..., Any]:
    """`getattr` or its kin, for an attribute that is named after a device."""

    def call(owner: Any, name: str, *rest: Any) -> Any:
        if owner is torch:
            return function(owner, to_npu(name), *rest)
        return function(owner, name if hasattr(owner, name) else as_cuda(name), *rest)

    return call


def _respelled(value: Any, old: str, new: str) -> Any:
    if not isinstance(value, str):
        return value
    kind, _, index = value.partition(":")
    is_device = kind == old and (not index or index.isdigit())
    is_tensor_type = value.startswith(f"torch.{old}.") and value.endswith("Tensor")
    return value.replace(old, new, 1) if is_device or is_tensor_type else value


def _other(name: Any) -> Any:
    if not isinstance(name, str):
        return name
    other = as_cuda(name)
    return to_npu(name) if other is name else other


class _Among:
    def __init__(self, container: Any) -> None:
        self._container = container

    def __contains__(self, item: Any) -> bool:
        container, other = self._container, _other(item)
        if other is item:
            return item in container
        if isinstance(container, str):
            # Not the other name as a substring: "input" holds "npu".
            return item in container or as_cuda(item) in as_cuda(container)
        if isinstance(container, Iterator):
            return any(member in (item, other) for member in container)
        return item in container or other in container


class _EitherKey:
    def __init__(self, mapping: Any) -> None:
        self._mapping = mapping

    def _held(self, key: Any) -> Any:
        other = _other(key)
        is_other = other is not key and key not in self._mapping and other in self._mapping
        return other if is_other else key

    def __getitem__(self, key: Any) -> Any:
        return self._mapping[self._held(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._mapping[self._held(key)] = value

    def __delitem__(self, key: Any) -> None:
        del self._mapping[self._held(key)]

    def __getattr__(self, method: str) -> Callable[..., Any]:
        call = getattr(self._mapping, method)
        return lambda key, *args, **kwargs: call(self._held(key), *args, **kwargs)
