"""``npu-adapter scan PATH|PACKAGE``"""

from __future__ import annotations

import argparse
from typing import Any

from npu_adapter.cli.output import add_json_option, print_json, printable
from npu_adapter.scanning.sources import scan
from npu_adapter.settings import TRANSLATE

_TITLES = {
    "handled": "Handled",
    "only under run": f"Handled only under npu-adapter run, or with the package in {TRANSLATE}",
    "not handled": "Not handled",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="PATH|PACKAGE", help="file, folder or package"
    )
    parser.add_argument(
        "--brief", action="store_true", help="count what is handled, instead of listing it"
    )
    add_json_option(parser)


def execute(args: argparse.Namespace) -> int:
    report = scan(args.sources)
    print_json(report) if args.json else _print_report(**report, brief=args.brief)
    is_unhandled = any(finding["verdict"] == "not handled" for finding in report["findings"])
    return int(is_unhandled or bool(report["unreadable"]))


def _print_report(
    files: int, findings: list[dict[str, Any]], unreadable: list[dict[str, Any]], brief: bool
) -> None:
    counts = []
    for verdict, title in _TITLES.items():
        chosen = [finding for finding in findings if finding["verdict"] == verdict]
        counts.append(f"{len(chosen)} {verdict}")
        if not (brief and verdict == "handled"):
            _print_section(title, "{what}: {note}", chosen)
    if unreadable:
        _print_section(
            "Not scanned: fix these, or use the Python they are for", "{error}", unreadable
        )
        counts.append(f"{len(unreadable)} not scanned")
    print(f"{files} file{'s' * (files != 1)}: {', '.join(counts)}")


def _print_section(title: str, template: str, rows: list[dict[str, Any]]) -> None:
    if rows:
        lines = (
            printable(f"  {row['file']}:{row['line']}: {template.format(**row)}") for row in rows
        )
        print(title, *lines, "", sep="\n")
