"""Whether this host has a TransformerEngine of its own."""

from __future__ import annotations

import importlib


def why_stand_aside() -> str | None:
    """Ask as Megatron does: a copy that is installed but does not import is of no use to it."""
    try:
        importlib.import_module("transformer_engine.pytorch.fp8")
    except ImportError:
        return None
    return "a TransformerEngine is installed, and Megatron uses it"
