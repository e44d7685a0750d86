"""Whether this host has a TransformerEngine of its own, and what version we report without one."""

from __future__ import annotations

from packaging.version import Version

from npu_adapter.patching.wrap import returning

#: The release whose interface our layers offer. Frameworks and T5's masks choose their paths by it.
OFFERED_VERSION = Version("2.0.0")
#: Wraps ``is_te_min_version`` in a module that asks only about what we supply. The release
#: above would not do: for the packing scheduler, Megatron asks for 2.9.
ANY_VERSION = returning(True)


def has_transformer_engine() -> bool:
    """Ask as Megatron does: a copy that is installed but does not import is of no use to it."""
    from npu_adapter.translation.packages import is_usable

    return is_usable("transformer_engine")


def decline_beside_transformer_engine() -> str | None:
    installed = "a TransformerEngine is installed, and Megatron uses it"
    return installed if has_transformer_engine() else None
