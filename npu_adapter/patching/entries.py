"""Each patch's state, and how it follows from the states of the patches that it needs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from npu_adapter.errors import SettingsError
from npu_adapter.patching.frameworks import Framework
from npu_adapter.patching.patch import Patch, Target
from npu_adapter.settings import normalise_name, suggestion

State = Literal["pending", "applied", "disabled", "skipped"]


@dataclass(frozen=True)
class PatchStatus:
    name: str
    state: State
    reason: str


@dataclass
class Entry:
    patch: Patch
    state: State
    reason: str = ""
    targets: list[Target] = field(default_factory=list)
    #: The framework that is yet to be imported. Until then the patch takes no part in anything.
    awaits: Framework | None = None
    #: It is off, and nothing else does its job. So those that need it are off too.
    is_missed: bool = False
    #: It is off only because a patch that it needs is.
    follows: bool = False

    @classmethod
    def pending(cls, patch: Patch) -> Entry:
        return cls(patch, "pending", targets=list(patch.all_targets), awaits=patch.framework)

    @property
    def is_on(self) -> bool:
        return self.state in ("pending", "applied")

    @property
    def why_needed(self) -> str:
        """What to say of a flag or a patch that needs this one while it is off."""
        return f"needs the patch {self.patch.name}, which is off ({self.reason})"

    def status(self) -> PatchStatus:
        reason = self.patch.reason if self.state == "applied" else self.reason
        if self.state == "pending":
            modules = sorted({*self.patch.rewrites, *(target.module for target in self.targets)})
            awaited = self.awaits.distribution if self.awaits else " or ".join(modules)
            reason = f"waiting for the import of {awaited}"
        return PatchStatus(self.patch.name, self.state, reason)


class Entries(dict[str, Entry]):
    def on(self) -> list[Entry]:
        return [entry for entry in self.values() if entry.is_on and not entry.awaits]

    def waiting(self) -> list[Entry]:
        return [entry for entry in self.values() if entry.is_on and entry.awaits]

    def find(self, name: str) -> Entry:
        name = normalise_name(name)
        if name not in self:
            raise SettingsError(f"{name!r} is not a patch. {suggestion(name, self)}")
        return self[name]

    def missed_by(self, patch: Patch) -> Entry | None:
        return next((needed for needed in map(self.find, patch.needs) if needed.is_missed), None)

    def dependants(self, name: str) -> list[Entry]:
        """All that need a patch, also through others. Each comes after one that it needs."""
        direct = [e for e in self.values() if name in map(normalise_name, e.patch.needs)]
        return [each for e in direct for each in (e, *self.dependants(e.patch.name))]

    def follow_needs(self, entry: Entry) -> None:
        if entry.is_on and (needed := self.missed_by(entry.patch)):
            entry.state, entry.reason = needed.state, needed.why_needed
            entry.is_missed = entry.follows = True
