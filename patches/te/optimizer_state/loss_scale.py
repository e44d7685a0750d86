"""The fp16 loss scale in checkpoints. Megatron leaves it out of ``fsdp_dtensor``."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from npu_adapter.mcore.optimizer.atomic_load import refuse
from npu_adapter.patching import Original, bind

KEY = "grad_scaler"


class IfSaved(dict[str, Any]):
    """A scaler's state in a template. It is emptied where the checkpoint has none."""


def check_scaler(scaler: Any, saved: dict[str, Any]) -> None:
    if missing := sorted(set(scaler.state_dict()) - set(saved)):
        raise refuse(f"its loss scaler lacks {', '.join(missing)}, as a constant loss scale does")


def set_up_planner(original: Original, *args: Any, **kwargs: Any) -> Any:
    _, state_dict, metadata, *_ = bind(original, args, kwargs).arguments.values()
    for scaler in _scalers(state_dict):
        if metadata and not any(f".{KEY}." in key for key in metadata.state_dict_metadata):
            scaler.clear()
    return original(*args, **kwargs)


def _scalers(node: Any) -> Iterator[IfSaved]:
    if isinstance(node, IfSaved):
        yield node
    elif isinstance(node, dict):
        for child in node.values():
            yield from _scalers(child)
