"""The arguments of a recomputed multi-token-prediction layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from npu_adapter.patching.in_call import signature_of


def saving_only_tensors(
    original: Callable[..., Any],
    self: Any,
    forward_func: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    names = [name for name, value in kwargs.items() if isinstance(value, Tensor)]
    others = {name: value for name, value in kwargs.items() if name not in names}
    positional = len(args)

    def forward(*saved: Any) -> Any:
        tensors = dict(zip(names, saved[positional:], strict=True))
        return forward_func(*saved[:positional], **tensors, **others)

    return original(self, forward, *args, *(kwargs[name] for name in names))


def with_padding_mask(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if "padding_mask" in kwargs and "padding_mask" not in signature_of(original).parameters:
        self = _WithPaddingMask(self, kwargs.pop("padding_mask"))
    return original(self, *args, **kwargs)


class _WithPaddingMask:
    """The layer as one micro-batch sees it, in the forward pass and when it is recomputed."""

    def __init__(self, layer: Any, mask: Tensor | None) -> None:
        self._layer, self._mask = layer, mask

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def _proj_and_transformer_layer(self, **kwargs: Any) -> Any:
        return self._layer._proj_and_transformer_layer(padding_mask=self._mask, **kwargs)
