"""The options that the patches of this process declare."""

from __future__ import annotations

from typing import TypeVar

from npu_adapter.mcore.options.declarations import Lifts, Refusal, SpeedOnly
from npu_adapter.patching.activation import activate

Kind = TypeVar("Kind")
Liftable = TypeVar("Liftable", Refusal, SpeedOnly)


def declared_by_patch(kind: type[Kind]) -> list[tuple[str, Kind]]:
    """The options of one kind, of the patches that are on, each with its patch's name."""
    return [(patch, option) for patch, option in activate().options() if isinstance(option, kind)]


def declared(kind: type[Kind]) -> list[Kind]:
    return [option for _, option in declared_by_patch(kind)]


def not_lifted(kind: type[Liftable]) -> list[Liftable]:
    lifted = {(lift.of, lift.field) for lift in declared(Lifts)}
    return [
        option for patch, option in declared_by_patch(kind) if (patch, option.field) not in lifted
    ]
