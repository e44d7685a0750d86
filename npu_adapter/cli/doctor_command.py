"""``npu-adapter doctor``"""

from __future__ import annotations

import argparse
from collections import Counter
from typing import Any

from npu_adapter.cli.output import add_json_option, print_json, print_table
from npu_adapter.doctor.examination import examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--emulate", action="store_true", help="try the patches on the emulator")
    add_json_option(parser)


def execute(args: argparse.Namespace) -> int:
    report = examine(args.emulate)
    if args.json:
        print_json(report)
    else:
        _print_report(report)
    return int(any(finding["level"] == "error" for finding in report["findings"]))


def _print_report(report: dict[str, Any]) -> None:
    chips = ", ".join(f"{count} x {name}" for name, count in Counter(report["chips"]).items())
    copies = [
        ("Megatron", f"{c['version']} in {c['path']} ({'imported' if c['imported'] else 'hidden'})")
        for c in report["megatron"]
    ]
    print_table(
        [
            ("npu_adapter", report["npu_adapter"]),
            ("Python", f"{report['python']} on {report['platform']}"),
            ("torch", report["torch"] or "not installed"),
            ("torch_npu", report["torch_npu"] or "not installed"),
            ("CANN", report["cann"] or "not found through ASCEND_HOME_PATH"),
            ("Driver", report["driver"] or "not found"),
            ("Chips", "EMULATED, not hardware" if report["emulated"] else chips or "none"),
            *(copies or [("Megatron", "not found")]),
            *(("Variable", f"{name}={value}") for name, value in report["environment"].items()),
        ]
    )
    if report["patches"]:
        applied = [p["name"] for p in report["patches"] if p["state"] == "applied"]
        others = [p for p in report["patches"] if p["state"] != "applied"]
        print("\nPatches, tried against this Megatron")
        print_table(
            [
                ("  applied", ", ".join(applied)),
                *((f"  {p['state']}", f"{p['name']}: {p['reason']}") for p in others),
            ]
        )
    print()
    rows = [((f["level"].upper(), f["problem"]), ("  fix", f["fix"])) for f in report["findings"]]
    print_table([row for pair in rows for row in pair])
    counts = Counter(finding["level"] for finding in report["findings"])
    print(f"\nErrors: {counts['error']}. Warnings: {counts['warning']}.")
