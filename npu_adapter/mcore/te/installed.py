"""Whether this host has a TransformerEngine of its own."""

from __future__ import annotations


def has_transformer_engine() -> bool:
    """Ask as Megatron does: a copy that is installed but does not import is of no use to it."""
    from npu_adapter.translation.packages import is_usable

    return is_usable("transformer_engine")


def decline_beside_transformer_engine() -> str | None:
    installed = "a TransformerEngine is installed, and Megatron uses it"
    return installed if has_transformer_engine() else None
