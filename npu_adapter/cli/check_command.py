"""``npu-adapter check``"""

from __future__ import annotations

import argparse
import math
import signal
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from npu_adapter.acceptance.session import checked
from npu_adapter.cli.output import add_json_option, print_json, print_table, printable
from npu_adapter.errors import AdapterError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report",
        type=Path,
        default=Path("npu-adapter-check.json"),
        metavar="FILE",
        help="where to write the report (default: %(default)s)",
    )
    parser.add_argument(
        "--only", metavar="NAMES", help="checks, groups or patches, such as rope,training.step"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="after which one check counts as hung (default: %(default)s)",
    )
    parser.add_argument("--emulate", action="store_true", help="try the command on the emulator")
    add_json_option(parser)


def execute(args: argparse.Namespace) -> int:
    if not 0 < args.timeout < math.inf:
        raise AdapterError(f"--timeout {args.timeout:g}: give a positive number of seconds.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with checked(args.report, args.only, args.timeout, args.emulate) as (report, rank):
        if not rank:
            print_json(report) if args.json else _print_report(report, args.report)
            sys.stdout.flush()
    return {"passed": 0, "failed": 1, "incomplete": 2}[report["result"]]


def _print_timings(entries: list[dict[str, Any]]) -> None:
    rows = []
    for entry in entries:
        if "kernel_ms" in entry:
            times = (f"{entry[route]:.3f}" for route in ("kernel_ms", "replaced_ms"))
            rows.append((entry["status"], *times, f"{entry['claim']}. {entry.get('fix', '')}"))
        elif entry["status"] == "untimed" and entry["outcome"] != "right":
            rows.append(("untimed", "", "", f"{entry['claim']}: {entry['detail']}"))
    if rows:
        print("\nEach kernel against the route that it replaces, in milliseconds on rank 0.")
        print_table(rows, ("", "Kernel", "Replaced", ""))


def _print_report(report: dict[str, Any], path: Path) -> None:
    entries = report["checks"]
    _print_timings(entries)
    if probes := [entry for entry in entries if entry["status"] in ("yes", "no")]:
        print("\nFor information. The adapter relies on none of these.")
        print_table((f"  {entry['status']}", entry["claim"]) for entry in probes)
    rows = [("SKIPPED", f"{e['name']}: {e['detail']}") for e in entries if e["status"] == "skipped"]
    for entry in (entry for entry in entries if entry["status"] == "failed"):
        where = f" (ranks {entry['ranks']})" if report["ranks"] > 1 else ""
        rows += [
            ("FAILED", f"{entry['name']}: {entry['claim']}"),
            ("  found", entry["detail"] + where),
            ("  fix", entry["fix"]),
        ]
    if report["stopped"]:
        rows.append(("STOPPED", f"{report['stopped']}. Not run: {len(report['not_run'])}."))
    if rows:
        print()
        print_table(rows)
    counts = Counter(entry["status"] for entry in entries)
    print(
        f"\nPassed: {counts['passed']}. Failed: {counts['failed']}. Skipped: {counts['skipped']}."
    )
    print(f"Device: {report['device']}")
    print(f"The report is in {printable(str(path))}.")
