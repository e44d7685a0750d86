"""Stops a job that asks for a refused option."""

from __future__ import annotations

from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.options.declarations import Refusal
from npu_adapter.mcore.options.declared import not_lifted


def refuse_unsupported(settings: Any) -> None:
    """Check a Megatron config or the parsed arguments, and name every fault at once."""
    lines = "".join(
        f"\n  {refusal.as_given(settings)}: {refusal.why}."
        for refusal in not_lifted(Refusal)
        if refusal.applies_to(settings)
    )
    if lines:
        raise UnsupportedError(
            f"These options are not supported on an NPU. Turn them off or change them:{lines}"
        )
