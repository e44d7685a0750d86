"""Stops a job that asks for a refused option."""

from __future__ import annotations

from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.options.declarations import Lifts, Refusal
from npu_adapter.mcore.options.declared import declared, declared_by_patch


def refuse_unsupported(settings: Any) -> None:
    """Check a Megatron config or the parsed arguments, and name every fault at once."""
    lifted = {(lift.of, lift.field) for lift in declared(Lifts)}
    lines = "".join(
        f"\n  {refusal.option} ({refusal.field}={getattr(settings, refusal.field)!r}): "
        f"{refusal.why}."
        for patch, refusal in declared_by_patch(Refusal)
        if (patch, refusal.field) not in lifted and refusal.applies_to(settings)
    )
    if lines:
        raise UnsupportedError(
            f"These options are not supported on an NPU. Turn them off or change them:{lines}"
        )
