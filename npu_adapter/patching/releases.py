"""Versions, Megatron's releases, and which one a given copy of it is."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import re
import sys
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from npu_adapter.errors import DriftError, UnsupportedError
from npu_adapter.log import warn_once
from npu_adapter.translation.packages import has_module

Release = tuple[int, int]

OLDEST: Release = (0, 12)
NEWEST: Release = (0, 21)


def release_of(version: str | None) -> Release | None:
    """The major and minor number, or None if that is no version."""
    with contextlib.suppress(InvalidVersion):
        # What follows need not be Python's way to write one: CANN has 8.2.RC1.alpha001.
        parsed = Version(".".join((version or "").split(".")[:2]))
        return parsed.major, parsed.minor
    return None


@functools.cache
def parse_release(text: str) -> Release:
    release = release_of(text)
    if not release or format_release(release) != text:
        raise ValueError(f"Write the Megatron release {text!r} as major.minor, such as '0.16'.")
    return release


def installed_version(distribution: str) -> str | None:
    from importlib import metadata  # Slow to import, and most jobs never ask.

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def format_release(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


class Megatron(NamedTuple):
    """A copy of megatron-core on disk."""

    release: Release
    version: str
    core: Path

    def __str__(self) -> str:
        return f"Megatron {self.version} in {self.core.parent}"


def read_megatron(core: Path) -> Megatron:
    """Identify the copy whose ``megatron/core`` folder is given, without importing it.

    Installed metadata is no guide: it may describe a copy that another one shadows.
    """
    info = core / "package_info.py"
    text = info.read_text(encoding="utf-8") if info.is_file() else ""
    fields = dict(re.findall(r"^(MAJOR|MINOR|PATCH)\s*=\s*(\d+)", text, re.MULTILINE))
    if len(fields) != 3:
        raise DriftError(
            f"Cannot tell which release the Megatron in {core.parent} is: {info} gives no MAJOR, "
            "MINOR and PATCH. Install megatron-core, or put a whole checkout on the path."
        )
    release = int(fields["MAJOR"]), int(fields["MINOR"])
    return Megatron(release, f"{format_release(release)}.{fields['PATCH']}", core)


def find_megatron() -> Megatron:
    """Identify the copy that ``import megatron.core`` gets, however it came onto the path."""
    spec = importlib.util.find_spec("megatron.core")
    if spec is None or not spec.submodule_search_locations:
        raise DriftError(
            f"The Megatron in {', '.join(sys.modules['megatron'].__path__)} has no megatron.core. "
            "Install megatron-core, or put a whole checkout on the path."
        )
    return read_megatron(Path(next(iter(spec.submodule_search_locations))))


def check_supported(megatron: Megatron) -> None:
    supported = f"{format_release(OLDEST)} to {format_release(NEWEST)}"
    if megatron.release < OLDEST:
        raise UnsupportedError(
            f"{megatron} is too old: npu_adapter supports megatron-core {supported}. "
            "Install one of those, and take older copies off PYTHONPATH."
        )
    if megatron.release > NEWEST:
        warn_once(
            f"{megatron} is newer than the releases that npu_adapter knows ({supported}). "
            "It will run if every patch still fits."
        )


def ships(module: str) -> bool:
    """Tell whether the Megatron being imported holds a module, without importing it."""
    return has_module(sys.modules["megatron"].__path__, module)
