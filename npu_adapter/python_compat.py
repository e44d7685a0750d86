"""Every use of CPython's private parts. tests/unit/test_private_parts.py has a test for each."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from argparse import Action, ArgumentParser


def inherited_by_children() -> dict[str, Any]:
    """A spawned process inherits this, and unpickles it before the function that it is to run."""
    import multiprocessing

    return multiprocessing.current_process()._config  # type: ignore[attr-defined]


def actions_of(parser: ArgumentParser) -> dict[str, Action]:
    """By each spelling of each option."""
    return parser._option_string_actions
