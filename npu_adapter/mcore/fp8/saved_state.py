"""Delayed scaling's ``_extra_state``, in TransformerEngine's format: a pickle in a uint8 tensor.

That pickle names TransformerEngine's classes. Reading it imports and runs nothing that it names.
"""

from __future__ import annotations

import io
import pickle
import warnings
from typing import Any

import torch
from torch import Tensor

from npu_adapter.log import warn_once
from npu_adapter.mcore.fp8 import delayed
from npu_adapter.mcore.fp8.delayed import ROLES, Rule, State
from npu_adapter.mcore.fp8.kept_weights import kept
from npu_adapter.mcore.fp8.scope import Recipe

_NAMES = [(f"{kind}_{way}", len(ROLES[way])) for way in ROLES for kind in ("scale", "amax_history")]
# Newer releases of Megatron put the second in place of the first.
_STORAGE_READERS = [
    ("torch.storage", "_load_from_bytes"),
    ("megatron.core.safe_globals", "safe_load_from_bytes"),
]


class _Recipe:
    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)


class _Format:
    def __init__(self, *largest: float) -> None:
        self.largest = largest

    def __reduce__(self) -> Any:
        return _Format, (self.largest,)  # A member of an enum, by its value.


_WRITTEN_AS = {
    _Recipe: "megatron.core.extensions.transformer_engine\nTEDelayedScaling",
    _Format: "transformer_engine.common.recipe\nFormat",
}


def _columns(layer: Any) -> delayed.Columns | None:
    rule = Recipe.of(layer.config).history if getattr(layer.config, "fp8", None) else None
    return rule and delayed.columns_of(layer, rule)


def saved(layer: Any, matmul: int | None = None) -> Tensor | None:
    """None if the layer has no history. A sharded checkpoint has one entry for each `matmul`."""
    columns = _columns(layer)
    if columns is None or (state := columns.state()) is None:
        return None
    if matmul is None:
        return _encoded(state, columns.rule, columns.matmuls)
    # As Megatron cuts it.
    own = {name: state[name].unflatten(-1, (roles, -1))[..., matmul] for name, roles in _NAMES}
    return _encoded({name: part.clone() for name, part in own.items()}, columns.rule, 1)


def load(layer: Any, entries: list[Any]) -> None:
    """`entries` is the layer's one entry, or one for each of its matmuls."""
    kept.forget(layer)
    if not entries or (columns := _columns(layer)) is None:
        return
    try:
        columns.load(_merged([_decoded(entry) for entry in entries], columns.matmuls))
    except Exception as error:  # Damaged pickles raise anything.
        warn_once(
            f"A layer's FP8 scales in this checkpoint cannot be read ({type(error).__name__}: "
            f"{error}). They start again from 1, as in a new job."
        )
        columns.load(None)


def _merged(states: list[Any], matmuls: int) -> State | None:
    if not all(state and "scale_fwd" in state for state in states):
        return None  # Of a job in bf16, or with another recipe.
    merged = {}
    for name, roles in _NAMES:
        merged[name] = torch.stack([state[name] for state in states], -1).flatten(-2).float()
        if merged[name].shape[name.startswith("amax") :] != (roles * matmuls,):
            raise ValueError(f"{name} is {list(merged[name].shape)}, for {matmuls} matmuls")
    return merged


def _encoded(state: State, rule: Rule, matmuls: int) -> Tensor:
    largest = {f"fp8_max_{direction}": int(rule.largest(direction)) for direction in ROLES}
    recipe = _Recipe(
        margin=rule.margin,
        fp8_format=_Format(*largest.values()),
        amax_history_len=rule.length,
        amax_compute_algo=rule.algorithm,
        scaling_factor_compute_algo=None,
        reduce_amax=True,
        fp8_dpa=False,
        fp8_mha=False,
    )
    others = {"fp8_checkpoint": True, "num_gemms": matmuls, **largest}
    # This protocol spells a class as two lines of text, and records no length that includes them.
    data = pickle.dumps({"recipe": recipe, **state, "extra_fp8_variables": others}, protocol=3)
    for ours, theirs in _WRITTEN_AS.items():
        data = data.replace(f"{__name__}\n{ours.__name__}\n".encode(), f"{theirs}\n".encode())
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _decoded(entry: Any) -> Any:
    if isinstance(entry, io.BytesIO):  # Of TransformerEngine 1.
        return _weights_in(entry.getvalue())
    if entry is None or not entry.numel():
        return None
    return _InertUnpickler(io.BytesIO(entry.cpu().numpy().tobytes())).load()


def _weights_in(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _tensor_on(storage: Any, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore"
        )  # Typed storages are deprecated, but torch still saves them.
        flat = torch.empty(0, dtype=storage.dtype, device="cpu").set_(storage.untyped())
    return flat.as_strided(size, stride, offset)


class _Inert:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """A new object each time, since a pickle can set attributes of what it is given."""
        if (module, name) in _STORAGE_READERS:
            return lambda data: _weights_in(data)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *args: _tensor_on(*args)
        return type("Inert", (_Inert,), {})
