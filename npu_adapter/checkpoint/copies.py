"""Values that every rank holds under one name are saved once, so they have to be equal."""

from __future__ import annotations

import hashlib
import io
import pickle
from typing import Any

import torch
from torch import Tensor

FAULT = "npu_adapter_fault"


class _ByValue(pickle.Pickler):
    """Equal values give equal bytes, whatever their device, identity or order in a set."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self.fast = True

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_meta or hasattr(value, "placements"):
                return "no values of its own"
            flat = value.detach().cpu().contiguous().flatten()
            content = flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")
            return hashlib.sha256(content).digest()
        if isinstance(value, set | frozenset):
            return repr(sorted(map(repr, value)))
        if type(value) is dict:
            return digest(sorted(value.items(), key=lambda item: repr(item[0])))
        return value.getvalue() if isinstance(value, io.BytesIO) else None


def digest(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _ByValue(file).dump(value)
    except (ValueError, RecursionError):  # It refers to itself.
        return hashlib.sha256(pickle.dumps(value)).digest()
    return hashlib.sha256(file.getvalue()).digest()


def mark_unfit_to_save(entry: Any, name: str) -> None:
    """It may still serve a load, which overwrites the values."""
    vars(entry)[FAULT] = (
        f"{name} differs between the ranks, and a checkpoint would hold only the first rank's. "
        "Give each rank's value a key of its own, such as one with the rank in it, or make the "
        "values equal before to_megatron."
    )
