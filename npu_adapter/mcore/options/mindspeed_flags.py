"""Reads MindSpeed's flags as Megatron's, and names the replacement of each that has none."""

from __future__ import annotations

import pkgutil
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.log import is_rank_zero, warn_once
from npu_adapter.mcore.options.declarations import MindSpeedFlag, Replacement
from npu_adapter.mcore.options.declared import declared
from npu_adapter.python_compat import actions_of

_UNKNOWN = "Megatron has no such flag, and MindSpeed-LLM's own are not carried over; remove it"


class MindSpeedFlags:
    """The work on one command line: `add_to` its parser, and then `translate` the result."""

    def __init__(self) -> None:
        self._accepted: list[MindSpeedFlag] = []
        self._refused_values: list[tuple[str, str, str]] = []
        self._unknown: list[str] = []

    def add_to(self, parser: ArgumentParser) -> None:
        self._parser = parser
        group = parser.add_argument_group(title="MindSpeed's flags, read by npu_adapter")
        for flag in declared(MindSpeedFlag):
            if flag.value:
                if self._allow(flag.option, flag.value):
                    self._accepted.append(flag)
            elif flag.option not in actions_of(parser):
                settings = {"help": f"Read as: {flag.means}.", **flag.settings}
                group.add_argument(flag.option, dest=_dest(flag), default=SUPPRESS, **settings)
                self._accepted.append(flag)
        for replacement in declared(Replacement):
            for option, _, value in (use.partition(" ") for use in replacement.uses):
                if value and self._allow(option, value):
                    self._refused_values.append((option, value, replacement.advice))
        parser.parse_args = self._parse_keeping_unknown_flags  # type: ignore[method-assign]

    def translate(self, args: Namespace) -> None:
        """Change the arguments in place, or name every fault at once."""
        faults = [(option, _advice(option) or _UNKNOWN) for option in self._unknown]
        faults += [
            (f"{option} {value}", advice)
            for option, value, advice in self._refused_values
            if self._is_chosen(args, option, value)
        ]
        for flag, value in list(self._given(args)):
            try:
                self._set(args, flag, value)
            except ValueError as fault:
                faults.append((flag.use, str(fault)))
            else:
                if is_rank_zero():
                    warn_once(f"MindSpeed's {flag.use} is read as: {flag.means}.")
        if faults:
            lines = "".join(f"\n  {use}: {advice}." for use, advice in faults)
            raise UnsupportedError(f"Change these flags of MindSpeed's:{lines}")

    def _allow(self, option: str, value: str) -> bool:
        """Let a value past the parser. Tell whether it is ours to read."""
        action = actions_of(self._parser).get(option)
        if action is None or action.choices is None or value in action.choices:
            return False
        action.choices = [*action.choices, value]
        return True

    def _parse_keeping_unknown_flags(self, *args: Any, **kwargs: Any) -> Any:
        parsed, rest = self._parser.parse_known_args(*args, **kwargs)
        options = [word.partition("=")[0] for word in rest if word.startswith("--")]
        if rest and not any(map(_advice, options)):
            self._parser.error(f"unrecognized arguments: {' '.join(rest)}")
        self._unknown = list(dict.fromkeys(options))
        return parsed

    def _is_chosen(self, args: Namespace, option: str, value: str) -> bool:
        chosen = getattr(args, actions_of(self._parser)[option].dest, None)
        return value in chosen if isinstance(chosen, list) else chosen == value

    def _given(self, args: Namespace) -> Iterator[tuple[MindSpeedFlag, Any]]:
        for flag in self._accepted:
            if flag.value and self._is_chosen(args, flag.option, flag.value):
                yield flag, flag.value
            elif not flag.value and hasattr(args, _dest(flag)):
                # Taken out, so that a checkpoint's arguments are those of stock Megatron.
                yield flag, vars(args).pop(_dest(flag))

    def _set(self, args: Namespace, flag: MindSpeedFlag, value: Any) -> None:
        for field, new in _fields(args, flag, value).items():
            if not hasattr(args, field):
                raise ValueError(f"this release of Megatron has no {field}; use a later one")
            old = getattr(args, field)
            if not flag.value and old not in (None, new, self._parser.get_default(field)):
                raise ValueError(f"it means {field}={new!r}, but that is {old!r}; give only one")
            setattr(args, field, new)


def _fields(args: Namespace, flag: MindSpeedFlag, value: Any) -> Mapping[str, Any]:
    if not isinstance(flag.sets, str):
        return flag.sets
    return pkgutil.resolve_name(flag.sets)(args, value) if ":" in flag.sets else {flag.sets: value}


def _dest(flag: MindSpeedFlag) -> str:
    return "mindspeed" + flag.option[1:].replace("-", "_")


def _advice(option: str) -> str | None:
    for replacement in declared(Replacement):
        if any(fnmatchcase(option, use) for use in replacement.uses):
            return replacement.advice
    return None
