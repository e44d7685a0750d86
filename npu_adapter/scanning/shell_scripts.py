"""Finds NVIDIA's variables and tools, and the flags that an NPU lacks, in a shell script."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from npu_adapter.mcore.options import declarations
from npu_adapter.patching.catalogue import built_in_patches
from npu_adapter.scanning.cuda_uses import VARIABLES, Ruling, Use

SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".sub")

_SHEBANG = re.compile(rb"(\xef\xbb\xbf)?#!.*[/ ](ba|da|k|z)?sh\b")
# A quoted text may span lines, and a # in it begins no comment. One at a line's start is still
# meant as one.
_COMMENT = re.compile(r"""(\\.|"(?:\\.|[^"\\])*"|'[^'\n]*')|(?<!\S)#[^\n]*""", re.DOTALL)
_WORD = re.compile(r"""(?:\$\{[^}\n]*\}|[^\s"'\\;|&()])+|[;|&]""")
_REFERENCE = re.compile(r"\$\{(\w+)(?::?[-=]([^}]*))?\}|\$(\w+)")
_ASSIGNMENT = re.compile(r"""(?<![\w$-])(\w+)=["']?((?:\$\{[^}\n]*\}|[^\s"';])*)""")
_FLAG = re.compile(r"(?:\w+\+?=)?(--[a-z][\w-]*)(?:=(.*))?")
_NAMES = {
    "CUDA_DEVICE_MAX_CONNECTIONS": ("handled", "Megatron checks it, and the NPU ignores it"),
    **{pattern: ("not handled", note) for pattern, note in VARIABLES.items()},
    r"NVTE_\w+": ("not handled", "there is no TransformerEngine to read it"),
    r"(CUDA|CUDNN|CUBLAS|NVSHMEM|NVIDIA|TORCH_CUDA)_\w+": (
        "not handled",
        "has no effect on an NPU",
    ),
}
_TOOLS = {"nvidia-smi": "use npu-smi", "nsys": "profile with --profile, or with msprof"}
_OF_TORCHRUN = ("--nnodes", "--nproc-per-node", "--node-rank", "--master-addr", "--master-port")


class _Given(NamedTuple):
    line: int
    written: str
    value: Any

    @property
    def option(self) -> str:
        return self.written.replace("_", "-")

    @property
    def words(self) -> str:
        return self.written if self.value is True else f"{self.written} {self.value}"


def is_shell_script(path: str | Path) -> bool:
    if Path(path).suffix in SUFFIXES:
        return True
    if Path(path).suffix in (".py", ".ipynb") or not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return bool(_SHEBANG.match(file.readline(200)))


def find_uses(content: bytes) -> list[Use]:
    text = re.sub(r"\r\n?", "\n", content.decode("utf-8-sig", errors="replace"))
    if "\0" in text:
        raise ValueError("it holds null bytes, as UTF-16 does; save it as UTF-8")
    text = re.sub(r"(?m)^[ \t]*#.*", "", text)
    text = _COMMENT.sub(lambda found: found[1] or "", text)
    uses: list[Use] = []
    words: list[tuple[int, str]] = []
    variables: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.lstrip().startswith("unset "):
            uses += _names_in(number, line)
        for name, value in _ASSIGNMENT.findall(line):
            variables[name] = _expanded(value, variables)
        words += [(number, _expanded(word, variables)) for word in _WORD.findall(line)]
        if not line.endswith("\\"):
            words.append((number, ";"))
    return sorted({*uses, *_rule_on_flags(list(_flags_in(words)))})


def _names_in(number: int, line: str) -> Iterator[Use]:
    for name in re.findall(r"[\w-]+", line):
        rulings: list[Any] = [r for pattern, r in _NAMES.items() if re.fullmatch(pattern, name)]
        if rulings:
            yield Use(number, name, *rulings[0])
        elif name in _TOOLS:
            yield Use(number, name, "not handled", _TOOLS[name])


def _expanded(word: str, variables: dict[str, str]) -> str:
    """A variable that holds several words is read where it is set."""

    def value(found: re.Match[str]) -> str:
        known = variables.get(found[1] or found[3]) or found[2]
        return known if known and not known.startswith("--") else found[0]

    return _REFERENCE.sub(value, word)


def _flags_in(words: list[tuple[int, str]]) -> Iterator[_Given]:
    for (line, word), (_, following) in zip(words, [*words[1:], (0, ";")], strict=True):
        if found := _FLAG.fullmatch(word):
            has_value = not following.startswith(("--", ";", "|", "&", ">"))
            text = found[2] or (following if has_value else "true")
            named = {"true": True, "false": False, "none": None}
            value = int(text) if re.fullmatch(r"-?\d+", text) else named.get(text.lower(), text)
            yield _Given(line, found[1], value)


def _rule_on_flags(flags: list[_Given]) -> Iterator[Use]:
    options = [option for patch in built_in_patches() for option in patch.options]
    settings = {flag.option[2:].replace("-", "_"): flag.value for flag in flags}
    for flag in flags:
        if ruling := _rule_on_megatrons(flag, options, settings) or _rule_on_mindspeeds(
            flag, options
        ):
            is_text = isinstance(flag.value, str) and flag.value.startswith("$")
            yield Use(flag.line, flag.written if is_text else flag.words, *ruling)


def _rule_on_megatrons(flag: _Given, options: list[Any], settings: dict[str, Any]) -> Ruling | None:
    for option in options:
        if isinstance(option, declarations.Refusal | declarations.SpeedOnly):
            if option.option != flag.option:
                continue
            if (option.values or option.allowed) and str(flag.value).startswith("$"):
                continue
            value = False if flag.option.startswith("--no-") else flag.value
            try:
                applies = option.applies_to(SimpleNamespace(**{**settings, option.field: value}))
            except (AttributeError, TypeError):  # It depends on a value that the script lacks.
                continue
            if applies and isinstance(option, declarations.Refusal):
                return "not handled", f"refused, since {option.why}"
            if applies and isinstance(option, declarations.SpeedOnly):
                return "handled", f"changes only speed; {option.instead}"
    return None


def _rule_on_mindspeeds(flag: _Given, options: list[Any]) -> Ruling | None:
    own = [option.option for option in options if isinstance(option, declarations.Flag)]
    if flag.option in _OF_TORCHRUN or flag.written in own:
        return None
    advice = {
        use: option.advice
        for option in options
        if isinstance(option, declarations.Replacement)
        for use in option.uses
    }
    mapped = {o.use: o.means for o in options if isinstance(o, declarations.MindSpeedFlag)}
    for use in flag.words, flag.written:
        if use in mapped and use not in advice:
            return "handled", f"read as {mapped[use]}"
        for pattern, what_to_do in advice.items():
            if (" " in pattern) == (" " in use) and fnmatchcase(use, pattern):
                return "not handled", what_to_do
    return None
