"""Saving and merging mcore-bridge's LoRA adapters."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import nn


def only_weights_have_adapters(
    original: Callable[..., None],
    bridge: Any,
    mg_module: nn.Module | None,
    mg_key: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Upstream looks for the LoRA factors of an adapted layer's bias. Asked about the layer within,
    it skips the bias, and still joins the other stages' collective."""
    path, _, name = mg_key.rpartition(".")
    if bridge._peft_format and path and name != "weight" and _is_adapted(mg_module, path):
        mg_key = f"{path}.base_layer.{name}"
    original(bridge, mg_module, mg_key, *args, **kwargs)


def _is_adapted(module: nn.Module | None, path: str) -> bool:
    from mcore_bridge.tuners.lora import LoraParallelLinear

    try:
        return isinstance(operator.attrgetter(path)(module), LoraParallelLinear)
    except AttributeError:  # Another stage holds it.
        return False


def merge_keeping_a_copy(
    original: Callable[..., None], lora: Any, *args: Any, **kwargs: Any
) -> None:
    """Adding the update and subtracting it again rounds the weights. The copy is on the host."""
    if not lora.merged:
        lora._unmerged = {
            name: weight.detach().to("cpu", copy=True)
            for name, weight in lora.get_base_layer().named_parameters(recurse=False)
            if name.startswith("weight")
        }
    original(lora, *args, **kwargs)


def unmerge_from_the_copy(original: Callable[[Any], None], lora: Any) -> None:
    kept, was_merged = vars(lora).pop("_unmerged", {}), lora.merged
    original(lora)
    for name, values in kept.items() if was_merged else ():
        getattr(lora.get_base_layer(), name).detach().copy_(values)
