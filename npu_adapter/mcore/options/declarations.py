"""What a patch can declare in its ``options``. `hooks` has the one wrapper that reads each kind."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Literal

from npu_adapter.mcore.options import targets
from npu_adapter.patching.patch import Hook

Checker = Literal["arguments", "config", "optimizer"]


class Flag:
    """A command-line option, given as to `ArgumentParser.add_argument`.

    Unless `on_config` is false, it is also a keyword and an attribute of ``TransformerConfig``,
    under argparse's name for it. A config made without it lacks the attribute, so read it with
    `getattr` and a default.
    """

    def __init__(self, option: str, *, on_config: bool = True, **settings: Any) -> None:
        self.option, self.on_config, self.settings = option, on_config, settings
        self.name: str = settings.get("dest") or option.lstrip("-").replace("-", "_")
        self.hooks = [targets.PARSER, *(targets.CONFIG_BUILDERS if on_config else ())]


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
class Refusal:
    """A field of a config or of the parsed arguments that stops the job at its start.

    Any true value is refused, unless `values` lists the refused ones or `allowed` the others.

    Attributes:
        why: The cause, and the fix if that is not to turn the option off.
        flag: Its command-line name, if that is not the field's.
        only_if: Takes the config or the arguments, and tells whether the refusal holds for them.
    """

    field: str
    why: str
    _: KW_ONLY
    flag: str | None = None
    values: Collection[Any] = ()
    allowed: Collection[Any] = ()
    only_if: Callable[[Any], Any] | None = None
    hooks: ClassVar = targets.ALL_CHECKS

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


@dataclass(frozen=True)
class Lifts:
    """While this patch is on, the patch named `of` does not refuse the field."""

    field: str
    _: KW_ONLY
    of: str = "unsupported"
    hooks: ClassVar[Sequence[Hook]] = ()
