"""The options that the patches of this process declare."""

from __future__ import annotations

from typing import TypeVar

from npu_adapter.mcore.options.declarations import Flag
from npu_adapter.patching.activation import activate

Kind = TypeVar("Kind")


def declared(kind: type[Kind]) -> list[Kind]:
    """The options of one kind, of the patches that are on."""
    return [option for option in activate().options() if isinstance(option, kind)]


def declared_when_off(kind: type[Kind]) -> list[tuple[Kind, str]]:
    """What holds because a patch is off, each with the words that name the switch."""
    return [
        (option, entry.why_needed)
        for entry in activate().off()
        for option in (
            *entry.patch.when_off,
            *(flag.refusal for flag in entry.patch.options if isinstance(flag, Flag)),
        )
        if isinstance(option, kind)
    ]


def all_flags() -> list[Flag]:
    """Those of a patch that is off are read too, so that their refusal can name its switch."""
    of_others = [option for entry in activate().off() for option in entry.patch.options]
    return [*declared(Flag), *(option for option in of_others if isinstance(option, Flag))]
