"""Keeps the names in pickles of released layers working after the code has moved.

``torch.save(module)`` stores the path of each class and hook. When you move or rename one that a
release had, add it to `MOVED`.
"""

from __future__ import annotations

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: Each old module, and where its names are now. Paths start below ``npu_adapter``. A value is a
#: module, followed by ``:name`` if the name has changed too.
MOVED = {
    "layers.experts": {
        "ColumnParallelGroupedLinear": "mcore.layers.experts:TEColumnParallelGroupedLinear",
        "RowParallelGroupedLinear": "mcore.layers.experts:TERowParallelGroupedLinear",
        "_accept_any_extra_state": "old_names:_do_nothing",
    },
    "layers.extra_state": {
        "_add_entry": "mcore.layers.extra_state",
        "_drop_entry": "old_names:_drop_extra_state",
    },
    "layers.linear_2d": {
        "DownLinear2D": "mcore.tp_2d.linear",
        "NormQkvLinear2D": "mcore.tp_2d.linear:FusedQkvLinear2D",
        "NormUpLinear2D": "mcore.tp_2d.linear:FusedUpLinear2D",
        "ProjectionLinear2D": "mcore.tp_2d.linear",
        "QkvLinear2D": "mcore.tp_2d.linear",
        "UpLinear2D": "mcore.tp_2d.linear",
    },
    "layers.norm": {"LayerNorm": "mcore.layers.norm", "RMSNorm": "mcore.layers.norm"},
    "layers.norm_2d": {"LayerNorm2D": "mcore.tp_2d.norm", "RMSNorm2D": "mcore.tp_2d.norm"},
    "layers.te_attention": {"TEDotProductAttention": "mcore.attention.te_attention"},
    "layers.te_linear": {
        "TEColumnParallelLinear": "mcore.layers.te_linear",
        "TELayerNormColumnParallelLinear": "mcore.layers.te_linear",
        "TELinear": "mcore.layers.te_linear",
        "TERowParallelLinear": "mcore.layers.te_linear",
    },
    "parallel.context.core_attention": {"AcrossRanks": "mcore.attention.across_ranks"},
    "parallel.tp_2d.grid": {"Axis": "mcore.tp_2d.grid"},
    "parallel.tp_2d.model": {
        "_enter": "mcore.tp_2d.model",
        "_leave": "mcore.tp_2d.model",
        "_with_own_dropout": "mcore.tp_2d.model",
    },
    "parallel.tp_2d.shards": {"Layout": "mcore.tp_2d.shards"},
}
# A pickle may be what first imports the adapter, and Python then imports the parents in turn.
_REMOVED_PACKAGES = ("layers", "parallel.tp_2d")


def install() -> None:
    """List the old modules as imported. An import hook would stay in an idle process too."""
    for old in (*_REMOVED_PACKAGES, *MOVED):
        name = f"npu_adapter.{old}"
        module = sys.modules[name] = ModuleType(name)
        module.__spec__ = ModuleSpec(name, None)
        vars(module)["__getattr__"] = functools.partial(_look_up, old)


def _look_up(old: str, name: str) -> Any:
    if name not in MOVED.get(old, ()):
        raise AttributeError(f"module 'npu_adapter.{old}' has no attribute {name!r}")
    module, _, new_name = MOVED[old][name].partition(":")
    return getattr(importlib.import_module(f"npu_adapter.{module}"), new_name or name)


def _drop_extra_state(state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The load hook of a pickled ``TENorm``, which torch calls without the module."""
    state.pop(f"{prefix}_extra_state", None)


def _do_nothing(*_: Any) -> None:
    """The load hook of pickled grouped experts. Their class does its work."""
