"""A plain state dict of whole parameters, which are numbered within their groups.

The order shows only where weights and biases share a group, and there the saved shapes tell it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from npu_adapter.mcore.optimizer.expert_order import announce, earlier_order
from npu_adapter.mcore.optimizer.torch_state import model_parameters
from npu_adapter.patching import Original


def load(original: Original, self: Any, state_dict: Any) -> Any:
    # A rank without parameters has no optimizer.
    live = model_parameters(self) if self.optimizer else []
    if not any(map(earlier_order, live)):
        return original(self, state_dict)

    state_dict = dict(state_dict)
    key = next((k for k in ("optimizer", "optimizer_state_dict") if k in state_dict), None)
    inner = dict(state_dict[key]) if key else state_dict
    if key:
        state_dict[key] = inner
    # A state that lacks a part is refused further in.
    if "param_groups" in inner and "state" in inner:
        inner["param_groups"] = [
            _renumbered(g, inner["state"], live) for g in inner["param_groups"]
        ]
    halves = getattr(self, "float16_groups", [])
    for name in {"fp32_from_fp16", "fp32_from_fp16_params"} & set(state_dict):
        state_dict[name] = [
            _in_live_order(group, [master.shape for master in group], halves)
            for group in state_dict[name]
        ]
    return original(self, state_dict)


def _renumbered(group: dict[str, Any], states: Any, live: list[list[Tensor]]) -> dict[str, Any]:
    shapes = [
        next((v.shape for v in states.get(n, {}).values() if getattr(v, "ndim", 0)), None)
        for n in group["params"]
    ]
    return {**group, "params": _in_live_order(group["params"], shapes, live)}


def _in_live_order(items: Any, shapes: list[Any], groups: Sequence[Sequence[Tensor]]) -> Any:
    """Reorder `items` if their shapes are those of one of the groups in the earlier order."""
    for params in groups:
        order = earlier_order(params)
        if order and shapes == [params[index].shape for index in order]:
            announce()
            return [items[place] for place in sorted(range(len(order)), key=order.__getitem__)]
    return items
