"""Every use of CPython's private parts. tests/unit/test_private_parts.py has a test for each."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from argparse import ArgumentParser


def inherited_by_children() -> dict[str, Any]:
    """A spawned process inherits this, and unpickles it before the function that it is to run."""
    import multiprocessing

    return multiprocessing.current_process()._config  # type: ignore[attr-defined]


def has_option(parser: ArgumentParser, option: str) -> bool:
    return option in parser._option_string_actions
