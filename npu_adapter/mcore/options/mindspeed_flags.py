"""Reads MindSpeed's flags as Megatron's, and names the replacement of each that has none."""

from __future__ import annotations

import pkgutil
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.log import warn_on_rank_zero
from npu_adapter.mcore.options.declarations import MindSpeedFlag, Replacement
from npu_adapter.mcore.options.declared import all_flags, declared
from npu_adapter.python_compat import actions_of

_UNKNOWN = "Megatron has no such flag, and MindSpeed-LLM's own are not carried over; remove it"
# Megatron sets the first itself, and the rest are a launcher's.
_ALSO_OTHERS = {
    *("variable_seq_lengths", "nnodes", "nproc_per_node", "node_rank", "master_addr", "master_port")
}
# The arguments that a parser has set. Any other was set from Python.
_parsed: set[str] = set()


class OverridingFlag(MindSpeedFlag):
    """Its fields replace what other flags gave, and may be those of the config alone.

    In its `value`, ``*`` stands for any text.
    """


class MindSpeedFlags:
    """The work on one command line: `add_to` its parser, and then `translate` the result."""

    def __init__(self) -> None:
        self._accepted: list[MindSpeedFlag] = []
        self._refused_values: list[tuple[str, str, str]] = []
        self._unknown: list[str] = []
        self._stray: list[str] = []
        self._ignored: list[str] = []

    def add_to(self, parser: ArgumentParser) -> None:
        self._parser = parser
        group = parser.add_argument_group(title="MindSpeed's flags, read by npu_adapter")
        for flag in declared(MindSpeedFlag):
            if flag.value:
                if self._allow(flag.option, flag.value):
                    self._accepted.append(flag)
            elif flag.option not in actions_of(parser):
                settings = {"help": f"Read as: {flag.means}.", **flag.settings}
                group.add_argument(
                    flag.option, dest=_dest(flag.option), default=SUPPRESS, **settings
                )
                self._accepted.append(flag)
        for replacement in declared(Replacement):
            for option, _, value in (use.partition(" ") for use in replacement.uses):
                if value and self._allow(option, value):
                    self._refused_values.append((option, value, replacement.advice))
        self._parse_known = parser.parse_known_args
        vars(parser).update(
            parse_args=self._parse_keeping_unknown_flags, parse_known_args=self._parse_ignoring
        )

    def translate(self, args: Namespace) -> None:
        """Change the arguments in place, or name every fault at once."""
        faults = [(option, _advice(option) or _UNKNOWN) for option in self._unknown]
        refused = [
            (f"{option} {value}", advice)
            for option, value, advice in self._refused_values
            if self._is_chosen(args, option, value)
        ]
        flags = list(self._given(args))
        # In a line that has nothing of MindSpeed's, they are mere typos.
        is_mindspeeds = flags or refused or any(map(_advice, self._unknown))
        if self._stray and not (self._unknown and is_mindspeeds):
            self._parser.error(f"unrecognized arguments: {' '.join(self._stray)}")
        faults += refused
        for flag, value in flags:
            try:
                if not any(use.startswith(f"{flag.option} ") for use, _ in refused):
                    self._set(args, flag, value)
            except ValueError as fault:
                faults.append((flag.use, str(fault)))
        if faults and self._ignored:
            # pretrain_gpt.py parses this way first, and the error should be complete.
            faults.append((", ".join(self._ignored), f"{_UNKNOWN}, unless the script defines it"))
        _refuse(faults)
        for flag, _ in flags:
            # Taken out, so that a checkpoint's arguments are those of stock Megatron.
            vars(args).pop(_dest(flag.option), None)
            warn_on_rank_zero(f"MindSpeed's {flag.use} is read as: {flag.means}.")
        _parsed.update(vars(args))

    def _allow(self, option: str, value: str) -> bool:
        """Let a value past the parser. Tell whether it is ours to read."""
        action = actions_of(self._parser).get(option)
        if action is None or action.choices is None or value in action.choices:
            return action is not None and "*" in value
        action.choices = [*action.choices, value]
        return True

    def _parse_keeping_unknown_flags(self, *args: Any, **kwargs: Any) -> Any:
        parsed, self._stray = self._parse_known(*args, **kwargs)
        self._unknown = _options_in(self._stray)
        return parsed

    def _parse_ignoring(self, *args: Any, **kwargs: Any) -> Any:
        """For ``ignore_unknown_args``, which must not hide a flag of MindSpeed's."""
        parsed, rest = self._parse_known(*args, **kwargs)
        self._unknown = list(filter(_advice, _options_in(rest)))
        self._ignored = [option for option in _options_in(rest) if not _advice(option)]
        return parsed, rest

    def _is_chosen(self, args: Namespace, option: str, value: str) -> bool:
        chosen = getattr(args, actions_of(self._parser)[option].dest, None)
        words = chosen if isinstance(chosen, list) else [chosen]
        return any(fnmatchcase(str(word), value) for word in words)

    def _given(self, args: Namespace) -> Iterator[tuple[MindSpeedFlag, Any]]:
        for flag in self._accepted:
            if flag.value and self._is_chosen(args, flag.option, flag.value):
                yield flag, getattr(args, actions_of(self._parser)[flag.option].dest)
            elif not flag.value and hasattr(args, _dest(flag.option)):
                yield flag, given(args, flag.option)

    def _set(self, args: Namespace, flag: MindSpeedFlag, value: Any) -> None:
        fields = _fields(args, flag, value)
        if flag.value or isinstance(flag, OverridingFlag):
            vars(args).update(fields)
            return
        for field, new in fields.items():
            if not hasattr(args, field):
                raise ValueError(f"this release of Megatron has no {field}; use a later one")
            old = getattr(args, field)
            if old not in (None, new, self._parser.get_default(field)):
                raise ValueError(f"it means {field}={new!r}, but that is {old!r}; give only one")
            setattr(args, field, new)


def given(args: Namespace, option: str, default: Any = None) -> Any:
    """The value of another of MindSpeed's flags, for the logic that reads one."""
    return getattr(args, _dest(option), default)


def check_options(options: Mapping[str, Any]) -> None:
    """Of options that are handed to MindSpeed itself, refuse those that have no equivalent."""
    names = {name for name in options if _advice("--" + name.replace("_", "-"))}
    _check_attributes(Namespace(**options), names - _ALSO_OTHERS)


def check_arguments(args: Namespace) -> None:
    if _parsed:
        _check_attributes(args, vars(args).keys() - _parsed - _ALSO_OTHERS)


def check_config(config: Any) -> None:
    _check_attributes(config, vars(config).keys() - config.__dataclass_fields__.keys())


def _check_attributes(settings: Any, names: set[str]) -> None:
    """MindSpeed reads its options from attributes too. Nothing would read them here."""
    ours = {flag.option for flag in all_flags()}
    mapped = {flag.option: flag for flag in declared(MindSpeedFlag) if not flag.value}
    faults = []
    for name in sorted(names):
        option, value = "--" + name.replace("_", "-"), getattr(settings, name)
        if option in ours or not isinstance(value, int | float | str | list) or not value:
            continue
        if flag := mapped.get(option):
            if flag.sets and not _holds(settings, flag, value):
                faults.append((f"{name}={value!r}", f"set the option of {flag.means}"))
        elif advice := _advice(option):
            faults.append((f"{name}={value!r}", advice))
    _refuse(faults)


def _holds(settings: Any, flag: MindSpeedFlag, value: Any) -> bool:
    if isinstance(flag, OverridingFlag):  # It would change other options.
        return False
    try:
        fields = _fields(settings, flag, value)
    except (AttributeError, ValueError):
        return False
    return all(getattr(settings, field, None) == wanted for field, wanted in fields.items())


def _refuse(faults: list[tuple[str, str]]) -> None:
    if faults:
        lines = "".join(f"\n  {use}: {advice}." for use, advice in faults)
        raise UnsupportedError(f"Change these flags of MindSpeed's:{lines}")


def _options_in(words: list[str]) -> list[str]:
    return list(dict.fromkeys(word.partition("=")[0] for word in words if word.startswith("--")))


def _fields(args: Namespace, flag: MindSpeedFlag, value: Any) -> Mapping[str, Any]:
    if not isinstance(flag.sets, str):
        return flag.sets
    return pkgutil.resolve_name(flag.sets)(args, value) if ":" in flag.sets else {flag.sets: value}


def _dest(option: str) -> str:
    return "mindspeed" + option[1:].replace("-", "_")


def _advice(option: str) -> str | None:
    for replacement in declared(Replacement):
        if any(fnmatchcase(option, use) for use in replacement.uses):
            return replacement.advice
    return None
