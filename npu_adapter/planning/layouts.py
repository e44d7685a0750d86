"""The command lines that ``--vary`` asks for."""

from __future__ import annotations

import itertools
import math
import shlex
from typing import NamedTuple

from npu_adapter.errors import AdapterError

MOST_LAYOUTS = 64


class Layout(NamedTuple):
    """`choices` has the value of each varied flag."""

    choices: dict[str, str]
    arguments: list[str]


def expand(arguments: list[str], varied: list[str]) -> list[Layout]:
    """Each of `varied` is ``FLAG=VALUE,VALUE``. ``on`` is the bare flag; ``off`` leaves it out."""
    axes: dict[str, list[str]] = {}
    for text in varied:
        name, _, listed = text.partition("=")
        flag = "--" + name.strip().lstrip("-").replace("_", "-")
        choices = [value.strip() for value in listed.split(",") if value.strip()]
        if flag == "--" or not choices:
            raise AdapterError(
                f"--vary {text!r} names no flag and values. Write it as "
                "--vary tensor-model-parallel-size=1,2,4."
            )
        axes[flag] = list(dict.fromkeys([*axes.get(flag, []), *choices]))
    if (count := math.prod(map(len, axes.values()))) > MOST_LAYOUTS:
        raise AdapterError(f"--vary makes {count} layouts. Give at most {MOST_LAYOUTS}.")
    kept = _without(arguments, set(axes))
    layouts = []
    for chosen in itertools.product(*axes.values()):
        choices_by_flag = dict(zip(axes, chosen, strict=True))
        words = added(arguments, choices_by_flag)
        brought = {word.partition("=")[0].replace("_", "-") for word in words if word[:2] == "--"}
        layouts.append(Layout(choices_by_flag, [*_without(kept, brought), *words]))
    return layouts


def added(arguments: list[str], choices: dict[str, str]) -> list[str]:
    """The words for these choices, spelled like the `arguments`: ms-swift uses underscores."""
    names = "".join(word.partition("=")[0][2:] for word in arguments if word.startswith("--"))
    joint = "_" if names.count("_") > names.count("-") else "-"
    spelled = [("--" + flag[2:].replace("-", joint), value) for flag, value in choices.items()]
    return [word for item in spelled for word in _words(*item)]


def _words(flag: str, value: str) -> list[str]:
    try:
        first, *further = shlex.split(value)
    except ValueError as error:
        raise AdapterError(f"--vary cannot read {value!r}: {error}. Close its quotes.") from None
    return [*{"on": [flag], "off": []}.get(first, [flag, first]), *further]


def _without(arguments: list[str], flags: set[str]) -> list[str]:
    kept, dropping = [], False
    for word in arguments:
        if word.startswith("--"):
            dropping = word.partition("=")[0].replace("_", "-") in flags
        if not dropping:
            kept.append(word)
    return kept
