"""Whether this host has a TransformerEngine of its own."""

from __future__ import annotations


def why_stand_aside() -> str | None:
    """Ask as Megatron does: a copy that is installed but does not import is of no use to it."""
    from npu_adapter.translation.packages import is_usable

    if is_usable("transformer_engine"):
        return "a TransformerEngine is installed, and Megatron uses it"
    return None
