"""Stops a job that asks for a refused option."""

from __future__ import annotations

from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.options.declarations import NeedsPatch, Refusal
from npu_adapter.mcore.options.declared import declared, declared_when_off
from npu_adapter.patching.activation import activate
from npu_adapter.patching.in_call import Original
from npu_adapter.translation.packages import is_usable


def refuse_unsupported(settings: Any) -> None:
    """Check a Megatron config or the parsed arguments, and name every fault at once."""
    always = [(refusal, refusal.why) for refusal in declared(Refusal)]
    switched = [(refusal, f"it {needs}") for refusal, needs in declared_when_off(Refusal)]
    lines = "".join(
        f"\n  {refusal.as_given(settings)}: {why}."
        for refusal, why in (*always, *switched)
        if refusal.applies_to(settings)
    )
    if lines:
        raise UnsupportedError(
            f"These options are not supported on an NPU. Turn them off or change them:{lines}"
        )


def refuse_call(original: Original, call: NeedsPatch, /, *args: Any, **kw: Any) -> Any:
    for entry in activate().off():
        is_missed = entry.is_missed and entry.patch.name == call.patch
        if is_missed and not (call.unless and is_usable(call.unless)):
            raise UnsupportedError(f"{call.what} {entry.why_needed}. Turn that patch on.")
    return original(*args, **kw)
