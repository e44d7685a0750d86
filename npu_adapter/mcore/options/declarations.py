"""What a patch can declare in its ``options``. `hooks` has the one wrapper that reads each kind."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

from npu_adapter.mcore.options import targets
from npu_adapter.patching.patch import Hook
from npu_adapter.patching.wrap import around

Checker = Literal["arguments", "config", "optimizer"]


class Flag:
    """A command-line option, given as to `ArgumentParser.add_argument`.

    Unless `on_config` is false, it is also a keyword and an attribute of ``TransformerConfig``,
    under argparse's name for it, and every kind of copy keeps it. A config made without it lacks
    the attribute, so read it with `getattr` and a default. While its patch is off, any value but
    the default is refused.
    """

    def __init__(self, option: str, *, on_config: bool = True, **settings: Any) -> None:
        self.option, self.on_config, self.settings = option, on_config, settings
        self.name: str = settings.get("dest") or option.lstrip("-").replace("-", "_")
        self.hooks = [targets.PARSER, *(targets.CONFIG_BUILDERS if on_config else ())]

    @property
    def refusal(self) -> Refusal:
        return Refusal(self.name, flag=self.option, allowed=[self.settings.get("default", False)])


class MindSpeedFlag:
    """A flag of MindSpeed's, or one `value` of it, that is read as Megatron's equivalent.

    It gives way to any other definition of the flag: Megatron's, the script's or a patch's `Flag`.

    Args:
        means: What it is read as, for the manual and for rank 0 to say.
        sets: The field of Megatron's that takes its value, or the values of some fields, or
            ``"module:function"`` that is given the arguments and the value, and returns those.
        value: For a flag that Megatron has too, the choice that only MindSpeed has.
        settings: As for `ArgumentParser.add_argument`. Without any, it is a switch.
    """

    hooks = (targets.PARSER,)

    def __init__(
        self,
        option: str,
        means: str,
        sets: str | Mapping[str, Any] | None = None,
        *,
        value: str | None = None,
        **settings: Any,
    ) -> None:
        self.option, self.means, self.sets, self.value = option, means, sets or {}, value
        self.settings = settings or {"action": "store_true"}
        self.use = f"{option} {value}" if value else option


@dataclass(frozen=True)
class Replacement:
    """What to do about flags of MindSpeed's that the parser does not know. The error says it.

    Attributes:
        uses: Flags, in which ``*`` stands for any text, or a flag and one of its values.
    """

    uses: Sequence[str]
    advice: str
    hooks: ClassVar = (targets.PARSER,)


@dataclass(frozen=True)
class Accepts:
    """Hides a field from Megatron's own check, which would ask for an NVIDIA package.

    Attributes:
        checker: Whose check: ``validate_args``, ``TransformerConfig``'s or ``OptimizerConfig``'s.
        shown: The value that the check sees.
        stays_off_with: Another field, with which the shown value is kept afterwards.
    """

    field: str
    _: KW_ONLY
    checker: Checker = "config"
    shown: Any = False
    stays_off_with: str | None = None

    @property
    def hooks(self) -> Sequence[Hook]:
        return targets.CHECKERS[self.checker]


@dataclass(frozen=True)
class CheckConfig:
    """Calls ``"module:function"`` with each new config, and again when a model is built from it."""

    path: str
    hooks: ClassVar = targets.CONFIG_CHECKS


@dataclass(frozen=True)
class CheckArguments:
    """Calls ``"module:function"`` with the parsed arguments, after Megatron's checks or first."""

    path: str
    _: KW_ONLY
    first: bool = False
    hooks: ClassVar = targets.CHECKERS["arguments"]


@dataclass(frozen=True)
class Adjust:
    """Calls ``"module:function"`` with each config and the parsed arguments, before any refusal."""

    path: str
    hooks: ClassVar = targets.ALL_CHECKS


@dataclass(frozen=True)
class Condition:
    """A test of a config or of the parsed arguments, with the `words` that the manual shows."""

    words: str
    test: Callable[[Any], Any]

    def __call__(self, settings: Any) -> bool:
        return bool(self.test(settings))

    def __and__(self, other: Condition) -> Condition:
        return Condition(f"{self.words}, {other.words}", lambda s: self(s) and other(s))


@dataclass(frozen=True)
class _Unsupported:
    """A field of a config or of the parsed arguments that cannot have some of its values.

    Those are all true values, unless `values` lists them or `allowed` the others.

    Attributes:
        flag: Its command-line name, if that is not the field's.
        only_if: The jobs for which this holds. Give a `Condition`, so that the manual can say.
    """

    field: str
    _: KW_ONLY
    flag: str | None = None
    values: Collection[Any] = ()
    allowed: Collection[Any] = ()
    only_if: Callable[[Any], Any] | None = None

    @property
    def option(self) -> str:
        return self.flag or "--" + self.field.replace("_", "-")

    def applies_to(self, settings: Any) -> bool:
        value = getattr(settings, self.field, None)
        if value is None:
            return False
        if self.values:
            asked = value in self.values
        else:
            asked = value not in self.allowed if self.allowed else bool(value)
        return asked and (self.only_if is None or bool(self.only_if(settings)))

    def as_given(self, settings: Any) -> str:
        return f"{self.option} ({self.field}={getattr(settings, self.field)!r})"


@dataclass(frozen=True)
class Refusal(_Unsupported):
    """An option that would change results. It stops the job at its start.

    Attributes:
        why: The cause, and the fix if that is not to turn the option off. In a patch's `when_off`
            the cause is the switch, and none is given.
    """

    why: str = ""
    hooks: ClassVar = targets.ALL_CHECKS


@dataclass(frozen=True)
class SpeedOnly(_Unsupported):
    """An option that changes only speed or memory. It is set to the nearest thing that an NPU has,
    and rank 0 says so once.

    Attributes:
        instead: What happens then, as a clause.
        becomes: Its new value.
        resets: New values for the fields that work only with it, where those are set.
    """

    instead: str
    _: KW_ONLY
    becomes: Any = False
    resets: Mapping[str, Any] | None = None
    hooks: ClassVar = targets.ALL_USES


class NeedsPatch:
    """Stops a call to `path` while `patch` is off. Megatron would ask for a package of NVIDIA's.

    Args:
        what: What the caller wants, as the subject of a sentence.
        unless: The import name of a package with which it works without the patch.
        releases: `since` and `until`, as for a target.
    """

    def __init__(
        self, what: str, patch: str, path: str, *, unless: str | None = None, **releases: Any
    ) -> None:
        self.what, self.patch, self.unless = what, patch, unless
        check = around("npu_adapter.mcore.options.refusals:refuse_call", self)
        self.hooks = [Hook(path, check, **releases)]
