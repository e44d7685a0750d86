"""Tables and JSON."""

from __future__ import annotations

import argparse
import json
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    """Align the columns, and wrap the last one to the terminal."""
    cells = [[printable(str(cell)) for cell in row] for row in (*filter(None, [header]), *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)][:-1]
    room = max(shutil.get_terminal_size((120, 0)).columns - sum(widths) - 2 * len(widths), 40)
    for *first, last in cells:
        lead = "".join(cell.ljust(width + 2) for cell, width in zip(first, widths, strict=True))
        for line in textwrap.wrap(last, room, break_long_words=False, break_on_hyphens=False) or [
            ""
        ]:
            print((lead + line).rstrip())
            lead = " " * len(lead)


def print_section(name: str, rows: list[Any], header: tuple[str, ...]) -> None:
    print()
    if rows:
        print_table(rows, header)
    else:
        print(f"No {name}.")


def printable(text: str) -> str:
    """Keep file names and source text from acting as terminal commands."""
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.2f} GiB"
