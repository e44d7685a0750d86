"""Says what to install when torchft is not there."""

from __future__ import annotations

import importlib

from npu_adapter.errors import AdapterError


def require_torchft() -> None:
    try:
        importlib.import_module("torchft")
    except ImportError as error:
        raise AdapterError(
            f"Fault tolerance needs torchft 0.2, which cannot be imported ({error}). "
            "Run: pip install 'npu_adapter[fault-tolerance]'. On aarch64 that needs Rust."
        ) from error
