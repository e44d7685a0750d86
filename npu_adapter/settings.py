"""Reads the ``NPU_ADAPTER*`` environment variables, as people type them."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from npu_adapter.errors import SettingsError
from npu_adapter.log import warn_once

CHIP = "NPU_ADAPTER_CHIP"
ENABLE = "NPU_ADAPTER_ENABLE"
DISABLE = "NPU_ADAPTER_DISABLE"
FP8_AS_BF16 = "NPU_ADAPTER_FP8_AS_BF16"
TRANSLATE = "NPU_ADAPTER_TRANSLATE"
#: Not a setting: ``npu-adapter record`` tells its job in it what to record.
RECORD = "NPU_ADAPTER_RECORD"
TE_STAND_IN = "NPU_ADAPTER_TE_STAND_IN"
#: What the adapter is built on, and so cannot translate.
NEVER_TRANSLATED = ("torch", "torch_npu", "npu_adapter")
# Users' own patches are registered after the variables are read, so only this prefix marks them.
USER_PREFIX = "user_"

VARIABLES = (
    "NPU_ADAPTER",
    "NPU_ADAPTER_CACHE",
    "NPU_ADAPTER_EMULATE",
    "NPU_ADAPTER_LOG",
    CHIP,
    DISABLE,
    ENABLE,
    FP8_AS_BF16,
    TE_STAND_IN,
    TRANSLATE,
)

#: The operators of the patches that are disabled. The registry keeps it, and `ops` obeys it.
disabled_operators: set[str] = set()

_YES = ("1", "true", "on", "yes", "y")
_NO = ("0", "false", "off", "no", "n")
_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "warn": logging.WARNING,
    "error": logging.ERROR,
    "critical": logging.CRITICAL,
    "off": logging.CRITICAL + 1,
}


@dataclass(frozen=True)
class Settings:
    on: bool = True
    emulate: bool = False
    enable: frozenset[str] = frozenset()
    disable: frozenset[str] = frozenset()
    log_level: int = logging.INFO
    translate: tuple[str, ...] = ()
    te_stand_in: tuple[str, ...] = ()

    def why_off(self, name: str, default: bool) -> str | None:
        """Say which setting keeps a patch off, or None if it is on."""
        if not self.on:
            return "NPU_ADAPTER=0"
        if name in self.enable:
            return None
        if name in self.disable:
            return f"{DISABLE}={name}"
        if "all" in self.disable:
            return f"{DISABLE}=all"
        if default or "all" in self.enable:
            return None
        return f"off by default; {ENABLE}={name} turns it on"


def read_settings(environ: Mapping[str, str], patch_names: Collection[str]) -> Settings:
    if not read_flag(environ, "NPU_ADAPTER", default=True):
        return Settings(on=False)
    _check_variable_names(environ)
    read_chip(environ)
    read_flag(environ, FP8_AS_BF16, default=False)
    enable = _read_names(environ, ENABLE, patch_names)
    disable = _read_names(environ, DISABLE, patch_names)
    if both := sorted(enable & disable):
        raise SettingsError(
            f"{ENABLE} and {DISABLE} both name {', '.join(both)}. Keep each name in one of them."
        )
    settings = Settings(
        emulate=read_flag(environ, "NPU_ADAPTER_EMULATE", default=False),
        enable=enable,
        disable=disable,
        log_level=_read_level(environ),
        translate=read_packages(environ),
        te_stand_in=read_packages(environ, TE_STAND_IN),
    )
    for variable, patch in (TRANSLATE, "megatron_source"), (TE_STAND_IN, "te_spec"):
        if read_packages(environ, variable) and (why := settings.why_off(patch, default=True)):
            raise SettingsError(
                f"{variable} needs the patch {patch}, which is off ({why}). Turn it on, or "
                f"unset {variable}."
            )
    return settings


def read_flag(environ: Mapping[str, str], variable: str, default: bool) -> bool:
    value = _clean(environ.get(variable, ""))
    if not value:
        return default
    if value not in _YES + _NO:
        raise SettingsError(
            f"{variable}={environ[variable]!r} is neither on nor off. "
            "Use 1, true, on or yes; or 0, false, off or no."
        )
    return value in _YES


def read_chip(environ: Mapping[str, str]) -> str:
    """The chip that the emulator is. A card ignores it."""
    chip = _clean(environ.get(CHIP, "")).upper() or "A2"
    if chip not in ("A2", "A3", "A5"):
        raise SettingsError(f"{CHIP}={environ[CHIP]!r} is not a chip. Use A2, A3 or A5.")
    return chip


def normalise_name(text: str) -> str:
    return re.sub(r"[-\s]+", "_", _clean(text))


def suggestion(name: str, choices: Collection[str]) -> str:
    import difflib

    close = difflib.get_close_matches(name, choices, n=1)
    guess = f"Did you mean {close[0]}? " if close else ""
    return f"{guess}The choices are: {', '.join(sorted(choices))}."


def _check_variable_names(environ: Mapping[str, str]) -> None:
    """A misspelt switch would leave on what the user believes to be off."""
    for variable in environ:
        ours = re.fullmatch(r"NPU[-_]?ADAPT[EO]R[-_]?(.*)", variable.upper())
        if not ours or variable in (*VARIABLES, RECORD):
            continue
        import difflib

        endings = {name.removeprefix("NPU_ADAPTER").lstrip("_"): name for name in VARIABLES}
        begins_alike = [ending for ending in endings if ending and ours[1].startswith(ending)]
        if close := begins_alike or difflib.get_close_matches(ours[1], endings, 1, 0.7):
            raise SettingsError(f"{variable} is not a setting. Did you mean {endings[close[0]]}?")
        warn_once(f"{variable} has no effect. The settings are: {', '.join(sorted(VARIABLES))}.")


def _clean(text: str) -> str:
    # Env files and container manifests hand quotes over as they were typed.
    return text.strip().strip("'\"").strip().lower()


def _read_names(
    environ: Mapping[str, str], variable: str, known: Collection[str]
) -> frozenset[str]:
    choices = {*known, "all"}
    names: set[str] = set()
    for item in re.split(r"[,;\uff0c]", environ.get(variable, "")):
        # Spaces may stand inside one name, or between several.
        whole = normalise_name(item)
        for name in [whole] if whole in choices else map(normalise_name, item.split()):
            if name and name not in choices and not name.startswith(USER_PREFIX):
                raise SettingsError(
                    f"{variable} names {item.strip()!r}, which is not a patch. "
                    f"{suggestion(name, choices)} "
                    f"To switch a patch of your own, begin its name with {USER_PREFIX}."
                )
            names.add(name)
    return frozenset(names - {""})


def read_packages(environ: Mapping[str, str], variable: str = TRANSLATE) -> tuple[str, ...]:
    # Case is kept: unlike patch names, these are import names.
    text = environ.get(variable, "").replace("-", "_")
    packages = tuple(dict.fromkeys(re.findall(r"[^\s,;\uff0c'\"]+", text)))
    for package in packages:
        parts = package.split(".")
        if not all(part.isidentifier() for part in parts) or parts[0] in NEVER_TRANSLATED:
            raise SettingsError(
                f"{variable} names {package!r}. Give packages by their import names, such as "
                f"mbridge, and none of {', '.join(NEVER_TRANSLATED)}."
            )
    return packages


def _read_level(environ: Mapping[str, str]) -> int:
    value = _clean(environ.get("NPU_ADAPTER_LOG", ""))
    if not value or value in _YES:
        return logging.INFO
    if value in _NO:
        return _LEVELS["off"]
    if value not in _LEVELS:
        raise SettingsError(
            f"NPU_ADAPTER_LOG={environ['NPU_ADAPTER_LOG']!r} is not a log level. "
            + suggestion(value, _LEVELS)
        )
    return _LEVELS[value]
