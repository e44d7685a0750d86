"""Keeps each patch's state, and applies it as its modules are imported."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from npu_adapter.errors import AdapterError, ConflictError, DriftError, SettingsError
from npu_adapter.log import logger, warn_once
from npu_adapter.patching import neighbours, releases
from npu_adapter.patching.attributes import Attributes, MisfitError, conflict
from npu_adapter.patching.entries import Entries, Entry, PatchStatus, State
from npu_adapter.patching.frameworks import Framework
from npu_adapter.patching.patch import Option, Patch, Target
from npu_adapter.settings import DISABLE, USER_PREFIX, Settings, disabled_operators


def is_within(module: str, package: str) -> bool:
    return module == package or module.startswith(package + ".")


class Registry:
    """All patches of one process. `idle` says why none is applied on this host."""

    def __init__(self, patches: Iterable[Patch], settings: Settings, idle: str | None) -> None:
        self.settings, self.idle = settings, idle
        self.megatron: releases.Megatron | None = None
        self._attributes = Attributes()
        self._failure: AdapterError | None = None
        self._adapted_by: neighbours.Neighbour | None = None
        self._entries = Entries({patch.name: self._new_entry(patch) for patch in patches})
        for entry in self._entries.values():
            self._take_place(entry.patch)
        for name in self._attributes.order:  # What a patch needs comes before it.
            self._entries.follow_needs(self._entries[name])
        for entry in self._entries.on():
            self._check_can_join(entry.patch)

    def start(self) -> None:
        """Apply what targets modules that are already loaded, such as torch."""
        self._switch_operators()
        try:
            for entry in self._entries.on() + self._entries.waiting():
                self._catch_up(entry)
        except AdapterError:
            for name in self._entries:
                self._attributes.restore(name)
            raise

    def defer_to(self, neighbour: neighbours.Neighbour) -> None:
        """Withdraw the patches whose job another adapter does, before it applies its own."""
        if self._adapted_by:
            return
        if neighbour.replaces is None and self.megatron:
            raise neighbour.too_late()
        for entry in self._entries.on() + self._entries.waiting():
            if neighbour.replaces is None or entry.patch.name in neighbour.replaces:
                try:
                    self._attributes.restore(entry.patch.name)
                except ConflictError as error:
                    raise neighbour.too_late() from error
                entry.state, entry.reason = "skipped", neighbour.reason
        if neighbour.replaces is None:
            self._adapted_by, self.idle = neighbour, neighbour.reason
            warn_once(f"all patches are disabled: {neighbour.reason}.")

    # The public interface.

    def status(self) -> list[PatchStatus]:
        return [entry.status() for entry in self._entries.values()]

    def original(self, path: str) -> Any:
        try:
            return self._attributes.original(Target(path, lambda original: original))
        except MisfitError as misfit:
            raise AdapterError(f"{path} has no original: {misfit}. Check the path.") from None

    def register(self, patch: Patch) -> None:
        if patch.name in self._entries:
            if self._entries[patch.name].patch is patch:
                return
            raise ConflictError(f"A patch named {patch.name} exists. Give yours another name.")
        entry = self._new_entry(patch)
        self._entries.follow_needs(entry)
        if entry.is_on:
            self._check_can_join(patch)
        self._take_place(patch)
        if entry.is_on:
            self._catch_up(entry)
        self._entries[patch.name] = entry
        for target in entry.targets if entry.is_on else ():
            if (
                _in_megatron(target)
                and target.module in sys.modules
                and "." not in target.attribute
            ):
                warn_once(
                    f"{patch.name} was registered after {target.module} was imported, so modules "
                    f"that imported {target.attribute} by name keep the original. "
                    "Register it before importing Megatron."
                )

    def undo(self, name: str) -> None:
        entry = self._entries.find(name)
        if not entry.is_on and not entry.follows:
            return
        for each in (entry, *self._entries.dependants(entry.patch.name)):
            if each.is_on:
                self._refuse_translation_switch(each.patch)
        self._turn_off(entry, "disabled", "undone by npu_adapter.undo")

    def apply(self, name: str) -> None:
        entry = self._entries.find(name)
        if entry.state != "disabled" or self.idle:
            return
        self._refuse_translation_switch(entry.patch)
        for neighbour in neighbours.present():
            if entry.patch.name in (neighbour.replaces or ()):
                raise ConflictError(f"Cannot apply {name}: {neighbour.reason}. Leave it off.")
        if needed := self._entries.missed_by(entry.patch):
            raise SettingsError(f"{entry.patch.name} {needed.why_needed}. Apply that first.")
        self._turn_on(entry.patch)
        for follower in self._entries.dependants(entry.patch.name):
            patch = follower.patch
            if self._entries[patch.name].follows and not self._entries.missed_by(patch):
                self._turn_on(patch)

    def target_modules(self, name: str) -> list[str]:
        """The modules that a patch is to be applied to, in the Megatron that was imported."""
        entry = self._entries.find(name)
        framework = entry.patch.framework
        if not entry.is_on or (framework and not framework.installed_version()):
            return []
        first = [framework.module] if framework else []
        return list(dict.fromkeys([*first, *(target.module for target in entry.targets)]))

    def options(self) -> list[Option]:
        """The options of the patches that are on."""
        return [option for entry in self._entries.on() for option in entry.patch.options]

    def off(self) -> list[Entry]:
        return [entry for entry in self._entries.values() if not entry.is_on]

    # What the import hook asks.

    def watches(self, module: str) -> bool:
        return (
            is_within(module, "megatron")
            or module in neighbours.NEIGHBOURS
            or self.translates(module)
            or bool(self.stand_ins(module))
            or bool(self._awaiting(module))
            or any(
                target.module == module for entry in self._entries.on() for target in entry.targets
            )
        )

    def translates(self, module: str) -> bool:
        packages = [package for entry in self._entries.on() for package in entry.patch.translates]
        if "megatron" in packages:
            packages += self.settings.translate
        return any(is_within(module, package) for package in packages)

    def stand_ins(self, module: str, is_translated: bool = False) -> dict[str, str]:
        """The providers of the stand-ins that a module sees, by package."""
        named: dict[Any, Any] = {"named": self.settings.te_stand_in}
        return {
            stand_in.package: stand_in.provider
            for entry in self._entries.on()
            for stand_in in entry.patch.stand_ins
            if (is_translated and stand_in.also == "translated")
            or any(is_within(module, p) for p in (*stand_in.seen_by, *named.get(stand_in.also, ())))
        }

    def before_module(self, module: str) -> None:
        if module in neighbours.NEIGHBOURS:
            self.defer_to(neighbours.NEIGHBOURS[module])
        if module.startswith("megatron."):
            self._before_megatron_module()
        for entry in self._awaiting(module):
            self._catch_up(entry)

    def _before_megatron_module(self) -> None:
        # Megatron guards many imports with a broad except, which must not swallow a failure.
        if self._failure:
            raise self._failure
        if self.megatron is None:
            for neighbour in neighbours.present():
                self.defer_to(neighbour)
            if self._adapted_by:
                if self._adapted_by.module not in sys.modules:
                    raise self._adapted_by.never_arrived()
                return
            self.megatron = releases.find_megatron()
            try:
                self._meet_megatron()
            except AdapterError as error:
                self._failure = error
                raise

    def after_module(self, module: ModuleType, name: str) -> None:
        try:
            for entry in self._entries.on():
                self._apply_to(entry, module, name)
        except AdapterError as error:
            self._failure = error
        if self._failure:
            raise self._failure

    # Internals.

    def _awaiting(self, module: str) -> list[Entry]:
        entries = (e for e in self._entries.values() if e.is_on or (e.follows and not self.idle))
        return [entry for entry in entries if entry.awaits and entry.awaits.module == module]

    def _turn_on(self, patch: Patch) -> None:
        self._check_can_join(patch)
        fresh = Entry.pending(patch)
        self._catch_up(fresh)
        self._entries[patch.name] = fresh
        self._switch_operators()

    def _turn_off(self, entry: Entry, state: State, reason: str) -> None:
        """Take those that need the patch along."""
        dependants = self._entries.dependants(entry.patch.name)
        for each in (entry, *dependants):
            self._attributes.check_intact(each.patch.name)
        entry.state, entry.reason, entry.is_missed, entry.follows = state, reason, True, False
        for each in (entry, *dependants):
            self._attributes.restore(each.patch.name)
            self._entries.follow_needs(each)
        self._switch_operators()

    def _switch_operators(self) -> None:
        disabled_operators.clear()
        disabled_operators.update(*(e.patch.operators for e in self.off() if e.state == "disabled"))

    def _declines(self, entry: Entry) -> bool:
        patch = entry.patch
        if not patch.decline or not (reason := patch.decline()):
            return False
        logger.debug("skipped %s: %s", patch.name, reason)
        if patch.gives_way:
            entry.state, entry.reason = "skipped", reason
        else:
            self._turn_off(entry, "skipped", reason)
        return True

    def _take_place(self, patch: Patch, outer: tuple[str, ...] = ()) -> None:
        """Fix a patch's depth among the wrappers of a target, whenever it is applied."""
        if patch.name in outer:
            raise ConflictError(
                f"The patches {', '.join(outer)} each ask to wrap the next. Remove one 'after'."
            )
        if patch.name not in self._attributes.order:
            for inner in (*patch.needs, *patch.after):
                self._take_place(self._entries.find(inner).patch, (*outer, patch.name))
            self._attributes.order.append(patch.name)

    def _new_entry(self, patch: Patch) -> Entry:
        if why_off := self.settings.why_off(patch.name, patch.default):
            return Entry(patch, "disabled", why_off, is_missed=True)
        if self.idle:
            return Entry(patch, "skipped", self.idle)
        return Entry.pending(patch)

    def _check_can_join(self, patch: Patch) -> None:
        claims = {target.path: target for target in patch.all_targets}
        for entry in self._entries.on():
            for theirs in entry.targets if entry.patch is not patch else ():
                ours = claims.get(theirs.path)
                # Targets that are bound to releases may never meet; they clash when applied.
                always = ours and not any((ours.since, ours.until, theirs.since, theirs.until))
                if ours and always and not (ours.shared and theirs.shared):
                    raise conflict(entry.patch.name, patch.name, ours)

    def _refuse_translation_switch(self, patch: Patch) -> None:
        is_yet_to_come = patch.framework and patch.framework.module not in sys.modules
        if patch.rewrites and not is_yet_to_come:
            raise SettingsError(
                f"{patch.name} changes source as it is imported, so it cannot be switched in a "
                "running process. Set NPU_ADAPTER_ENABLE or NPU_ADAPTER_DISABLE before the start."
            )

    def _meet_megatron(self) -> None:
        assert self.megatron is not None
        releases.check_supported(self.megatron)
        for name in sorted((self.settings.enable | self.settings.disable) - set(self._entries)):
            if name.startswith(USER_PREFIX):
                warn_once(f"a switch names {name}, but no patch of that name has been registered.")
        for entry in self._entries.on():
            self._narrow_to_release(entry)
            for text in entry.patch.silences:
                warnings.filterwarnings("ignore", re.escape(text), module=r"megatron\.")

    def _narrow_to_release(self, entry: Entry) -> None:
        """Drop targets that this Megatron is known to lack, and notice modules that have moved."""
        assert self.megatron is not None
        kept = []
        for target in entry.targets:
            if _in_megatron(target):
                # Older wheels hold megatron.core alone.
                subpackage = ".".join(target.module.split(".")[:2])
                if not target.holds_for(self.megatron.release) or not releases.ships(subpackage):
                    continue
                if not releases.ships(target.module):
                    raise self._drift(entry, target, "its module does not exist")
            kept.append(target)
        entry.targets = kept
        if not kept and not entry.patch.rewrites:
            entry.state = "skipped"
            entry.reason = f"Megatron {self.megatron.version} as installed has nothing for it to do"

    def _meet_framework(self, entry: Entry, framework: Framework) -> None:
        patch = entry.patch
        # Asked now, since the framework's source is rewritten before any target is applied.
        if self._declines(entry):
            return
        if entry.follows:
            if not patch.rewrites:
                return
            # Its import would go on to ask for the packages that the patch stands in for.
            raise SettingsError(f"{framework.distribution} {entry.reason}. Turn that patch on.")
        framework.check_version(patch.name)
        self._check_can_join(patch)
        for target in entry.targets:
            is_its_own = is_within(target.module, framework.package) and not _in_megatron(target)
            if is_its_own and not framework.ships(target.module):
                raise self._drift(entry, target, "its module does not exist")
        entry.state, entry.awaits = "applied", None

    def _catch_up(self, entry: Entry) -> None:
        if entry.awaits:
            if entry.awaits.module not in sys.modules:
                return
            self._meet_framework(entry, entry.awaits)
        if self.megatron and entry.is_on:
            self._narrow_to_release(entry)
        for name in dict.fromkeys(target.module for target in entry.targets):
            if entry.is_on and name in sys.modules:
                self._apply_to(entry, sys.modules[name], name)

    def _apply_to(self, entry: Entry, module: ModuleType, name: str) -> None:
        patch = entry.patch
        targets = [target for target in entry.targets if target.module == name]
        if not targets and not any(is_within(name, package) for package in patch.rewrites):
            return
        if not entry.is_on or (entry.state == "pending" and self._declines(entry)):
            return
        for target in [member for listed in targets for member in listed.members()]:
            try:
                self._attributes.replace(patch.name, target, module)
            except ConflictError as error:
                raise self._withdraw(entry, error) from None
            except MisfitError as misfit:
                raise self._drift(entry, target, str(misfit)) from None
            except Exception as error:
                raise self._drift(entry, target, f"replacing it raised {error!r}") from error
            logger.debug("applied %s to %s", patch.name, target.path)
        entry.state = "applied"

    def _drift(self, entry: Entry, target: Target, problem: str) -> AdapterError:
        name = entry.patch.name
        where = f" of {self.megatron}" if _in_megatron(target) else ""
        if framework := entry.patch.framework:
            problem += f" (the patch supports {framework.releases})"
        error = DriftError(
            f"The patch {name} does not fit {target.path}{where}: {problem}. Use a release that "
            f"the patch was written for, or run without it: {DISABLE}={name}."
        )
        return self._withdraw(entry, error)

    def _withdraw(self, entry: Entry, error: AdapterError) -> AdapterError:
        self._turn_off(entry, "skipped", str(error))
        return error


def _in_megatron(target: Target) -> bool:
    return is_within(target.module, "megatron")
