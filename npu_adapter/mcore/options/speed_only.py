"""Sets the options that change only speed to the nearest thing that an NPU has."""

from __future__ import annotations

from enum import Enum
from typing import Any

from npu_adapter.log import warn_on_rank_zero
from npu_adapter.mcore.options.declarations import SpeedOnly
from npu_adapter.mcore.options.declared import declared, declared_when_off


def replace_speed_only(settings: Any) -> None:
    """Change a Megatron config or the parsed arguments in place."""
    always = [(option, "is not supported on an NPU") for option in declared(SpeedOnly)]
    for option, cause in (*always, *declared_when_off(SpeedOnly)):
        if not option.applies_to(settings):
            continue
        warn_on_rank_zero(
            f"{option.as_given(settings)} {cause}, and does not change what is computed: "
            f"{option.instead}."
        )
        setattr(settings, option.field, option.becomes)
        for field, value in (option.resets or {}).items():
            if old := getattr(settings, field, None):
                setattr(settings, field, _like(old, value))


def _like(old: Any, value: Any) -> Any:
    """A finished config holds an enum's member where it was given the member's name."""
    if isinstance(old, Enum):
        return type(old)[value]
    return list(value) if isinstance(value, list) else value
