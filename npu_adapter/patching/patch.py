"""What a patch is: data, and the functions that build its replacements."""

from __future__ import annotations

import functools
import pkgutil
import re
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Protocol

from npu_adapter.patching.frameworks import Framework
from npu_adapter.patching.moved import places
from npu_adapter.patching.releases import Release, parse_release


@dataclass(frozen=True, eq=False)
class Target:
    """One attribute that a patch replaces.

    Attributes:
        path: ``"package.module:name"`` or ``"package.module:Class.name"``. It may end with
            the `parameters`, as in ``"package.module:Class.name(self, x, ...)"``. That of a
            built-in patch may begin with a ``<name>`` from `moved.MOVED`.
        wrap: Takes the original and returns its replacement. Static and class methods are
            handed over as plain functions, and stay what they were.
        parameters: The original's parameter names, without stars. Any other list is drift.
            End it with ``...`` to accept further parameters, which the replacement passes on.
        since: The first Megatron release that has the target, such as ``"0.14"``.
        until: The last one.
        create: The attribute may be absent, and ``wrap`` is then given None.
        shared: Other patches that also say so may wrap the same attribute.
    """

    path: str
    wrap: Callable[[Any], Any]
    _: KW_ONLY
    parameters: Sequence[Any] | None = None
    since: str | None = None
    until: str | None = None
    create: bool = False
    shared: bool = False

    def __post_init__(self) -> None:
        if self.parameters is None and (call := re.fullmatch(r"(.+)\(([\w, .]*)\)", self.path)):
            names = call[2].replace(",", " ").split()
            vars(self).update(path=call[1], parameters=[... if n == "..." else n for n in names])
        module, _, attribute = self.path.partition(":")
        parts = [*module.split("."), *attribute.split(".")]
        if not self.path.startswith("<") and not all(part.isidentifier() for part in parts):
            raise ValueError(f"Write the target {self.path!r} as 'package.module:Class.name'.")
        if isinstance(self.parameters, str):
            raise ValueError(f"Give the parameters of {self.path} as a list of names.")
        for bound in filter(None, (self.since, self.until)):
            parse_release(bound)

    @functools.cached_property  # The import hook reads it at every import in the process.
    def module(self) -> str:
        return self.path.partition(":")[0]

    @property
    def attribute(self) -> str:
        return self.path.partition(":")[2]

    @functools.cached_property  # A hook is told by its identity.
    def at_each_place(self) -> Sequence[Target]:
        """The target itself, or one for each place of a symbol that has moved."""
        if not self.path.startswith("<"):
            return [self]
        found = list(places(self.path, self.since, self.until))
        if not found:
            raise ValueError(f"{self.path} exists in none of the target's releases.")
        return [replace(self, path=path, since=since, until=until) for path, since, until in found]

    def members(self) -> Sequence[Target]:
        """The attributes to replace, once the module has run."""
        return [self]

    def holds_for(self, release: Release) -> bool:
        if self.since and release < parse_release(self.since):
            return False
        return not self.until or release <= parse_release(self.until)


@dataclass(frozen=True, eq=False, kw_only=True)
class Hook(Target):
    """A target that many patches hold. It wraps once, innermost, while any of them is on."""

    shared: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Family(Target):
    """Targets that only the loaded library can list. `path` is a label within that library.

    Attributes:
        paths: ``"module:function"`` that returns the members' paths.
        wrap: Takes a member's path, and returns what wraps that member.
    """

    paths: str

    @functools.cached_property
    def _members(self) -> Sequence[Target]:
        return [Target(path, self.wrap(path)) for path in pkgutil.resolve_name(self.paths)()]

    def members(self) -> Sequence[Target]:
        return self._members


class Option(Protocol):
    """A flag, a check or a refusal: data that its hooks read."""

    @property
    def hooks(self) -> Sequence[Hook]: ...


@dataclass(frozen=True)
class StandIn:
    """What some modules get when they import a package that is absent. No other code sees it.

    Attributes:
        package: The absent package's import name.
        provider: ``"module:function"`` that returns the stand-in. See `translation.stand_ins`.
        seen_by: The packages or modules that get it, whether or not they are translated.
        also: Who else does: all translated code, or the packages that the user names for it.
    """

    package: str
    provider: str
    _: KW_ONLY
    seen_by: Sequence[str] = ()
    also: Literal["translated", "named"] | None = None


@dataclass(frozen=True)
class Fix:
    """What is known of a fault that Megatron or a framework has on every device.

    Attributes:
        upstream: Its pull requests or issues, as ``"#5047"``, or commits. Empty if none is known.
        differs: What the same release computes instead, and so on a GPU. None if the fix only
            prevents an error, or changes no number.
        until: The last release that has the fault, for a patch that has no targets to tell.
    """

    upstream: Sequence[str]
    differs: str | None
    until: str | None = None


@dataclass(frozen=True, eq=False)
class Patch:
    """A named set of targets, applied wholly or not at all.

    Attributes:
        name: The user's switch, in lower case with underscores.
        reason: One line on why the patch exists.
        targets: What it replaces. Each is applied right after its module has run.
        needs: Names of patches without which this one is off.
        default: Whether it is on unless the user says otherwise.
        decline: Asked once, before the first target is applied. A text that it returns is the
            reason why the patch is skipped.
        translates: Packages whose source is translated as they are imported.
        after: Names of patches that this one wraps where they share a target. So does `needs`.

    The remaining fields are for the built-in patches, and are not public:
        since, until, shared: Those of each target that gives none.
        options: Its flags, checks and refusals, from `mcore.options.declarations`.
        when_off: The `Refusal` and `SpeedOnly` options that hold in their place while it is off.
        gives_way: Where it declines, another package does its job. Those that need it stay on.
        operators: The operators, such as ``"npu_swiglu"``, that nobody launches while it is off.
        feature: ``"module:name"`` of functions that run only when its feature is in use. For a
            patch whose targets other jobs pass through, and that has no operator to show for it.
        framework: The framework that it integrates, and waits for.
        stand_ins: Private stand-ins for packages that the framework cannot do without.
        silences: How those of Megatron's warnings begin that are untrue while the patch is on.
        fix: The fault that it fixes, for the patches of ``fixes/``.
    """

    name: str
    reason: str
    targets: Sequence[Target] = ()
    _: KW_ONLY
    needs: Sequence[str] = ()
    default: bool = True
    decline: Callable[[], str | None] | None = None
    translates: Sequence[str] = ()
    after: Sequence[str] = ()
    since: str | None = None
    until: str | None = None
    shared: bool = False
    options: Sequence[Option] = ()
    when_off: Sequence[Option] = ()
    gives_way: bool = False
    operators: Sequence[str] = ()
    feature: Sequence[str] = ()
    framework: Framework | None = None
    stand_ins: Sequence[StandIn] = ()
    silences: Sequence[str] = ()
    fix: Fix | None = None

    def __post_init__(self) -> None:
        if not self.name.isidentifier() or self.name != self.name.lower() or self.name == "all":
            raise ValueError(
                f"{self.name!r} cannot name a patch: use lower case and underscores, "
                "and not the word 'all'."
            )
        if any(isinstance(names, str) for names in (self.needs, self.after, self.translates)):
            raise ValueError(
                f"Patch {self.name}: give 'needs', 'after' and 'translates' as lists of names."
            )
        targets = map(self._completed, self.targets)
        vars(self)["targets"] = [t for target in targets for t in target.at_each_place]
        if not self.all_targets and not self.rewrites:
            raise ValueError(f"Patch {self.name} does nothing: give it a target.")

    def _completed(self, target: Target) -> Target:
        given: dict[str, Any] = {"since": self.since, "until": self.until, "shared": self.shared}
        lacking = {name: v for name, v in given.items() if v and not getattr(target, name)}
        return replace(target, **lacking) if lacking else target

    @functools.cached_property
    def rewrites(self) -> tuple[str, ...]:
        """The packages whose source it changes as they are imported."""
        return (*self.translates, *(name for s in self.stand_ins for name in s.seen_by))

    @functools.cached_property
    def all_targets(self) -> tuple[Target, ...]:
        """Its own targets, and the hooks that read its options."""
        hooks = dict.fromkeys(hook for option in self.options for hook in option.hooks)
        return (*self.targets, *(t for hook in hooks for t in hook.at_each_place))
