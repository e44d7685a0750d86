"""``npu-adapter compare FIRST SECOND``"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import os
from pathlib import Path
from typing import Any

from npu_adapter.cli.output import add_json_option, print_json, print_table, printable
from npu_adapter.comparing import logs
from npu_adapter.errors import AdapterError

_PICTURES = ".png", ".svg", ".pdf"
_NO_PLOT = "plot needs matplotlib: pip install matplotlib, or the extra 'plot'."
_FURTHER = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", help="the record or the training log that is trusted")
    parser.add_argument("second", help="the one to test")
    parser.add_argument("--plot", metavar="FILE", help="for logs; default: a new compare.png")
    add_json_option(parser)


def execute(args: argparse.Namespace) -> int:
    sides = args.first, args.second
    for side in sides:
        if not os.path.exists(side):
            raise AdapterError(f"there is no {side!r}. Name two records or two training logs.")
    if os.path.isdir(args.first) != os.path.isdir(args.second):
        raise AdapterError("one is a folder and one a file. Name two records or two training logs.")
    if os.path.isdir(args.first):
        report, show = _of_records(args), _print_records
    else:
        report, show = _of_logs(args), _print_logs
    if args.json:
        print_json(report)
    else:
        show(report)
        for note in report["notes"]:
            print(f"Note: {note}")
    return 0 if report["agree"] else 1


def _of_records(args: argparse.Namespace) -> dict[str, Any]:
    from npu_adapter.comparing.comparison import compare
    from npu_adapter.comparing.files import Record

    if args.plot:
        raise AdapterError("--plot draws two training logs, and these are records. Leave it out.")
    return compare(Record(args.first), Record(args.second))


def _of_logs(args: argparse.Namespace) -> dict[str, Any]:
    if args.plot and Path(args.plot).suffix.lower() not in _PICTURES:
        raise AdapterError(
            f"--plot cannot write {args.plot!r}. Name a {', '.join(_PICTURES)} file."
        )
    report: dict[str, Any] = {**logs.compare(args.first, args.second), "plot": None}
    names = (f"compare{f'-{number}' * (number > 1)}.png" for number in itertools.count(1))
    picture = args.plot or next(name for name in names if not os.path.lexists(name))
    problem = None if importlib.util.find_spec("matplotlib") else _NO_PLOT
    try:
        if not problem:
            logs.draw(report, [printable(args.first), printable(args.second)], Path(picture))
            report["plot"] = picture
    except OSError as error:
        problem = f"plot cannot be written to {picture}: {error.strerror}."
    if problem and args.plot:
        raise AdapterError(f"the {problem}")
    report["notes"] += [f"The {problem}"] * bool(problem)
    return report


def _print_logs(report: dict[str, Any]) -> None:
    def percent(error: float | None) -> str:
        return "not finite" if error is None else f"{error:.3%}"

    rows = [
        (
            words,
            len(measure["steps"]),
            percent(measure["mean_relative_error"]),
            percent(measure["largest_relative_error"]),
            "none" if measure["first_failing_step"] is None else measure["first_failing_step"],
        )
        for name, words in logs.MEASURES.items()
        if (measure := report.get(name))
    ]
    bar = f"{report['bar']:.0%}"
    print_table(rows, ("", "steps", "mean relative error", "largest", f"first step over {bar}"))
    if first := report["first"]:
        print(f"\nThe logs differ: a mean is over Huawei's bar of {bar}.")
        print(f"The first step that fails is {first['step']}, in the {first['module']}.")
    else:
        print(f"\nThe logs agree: each mean is within Huawei's bar of {bar}.")
    if report["plot"]:
        print(f"The plot is {printable(report['plot'])}.")


def _print_records(report: dict[str, Any]) -> None:
    for side in report["sides"]:
        layout = " ".join(f"{name.upper()}={size}" for name, size in side["layout"].items())
        device = "emulated " * side["is_emulated"] + side["device"]
        print(
            printable(
                f"{side['folder']}: {device}, {layout}, Megatron {side['versions']['megatron']}"
            )
        )
    print()
    first, rows = report["first"], []
    for stage, result in report["stages"].items():
        closest = result["closest"] and "{:.0%} of its limit: {}".format(*result["closest"])
        differs = first and first["stage"] == stage
        rows.append((stage, result["compared"], "DIFFERS" if differs else closest or "equal"))
    print_table(rows, ("stage", "compared", "largest difference"))
    if not first:
        print(
            "\nThe jobs agree over {steps} steps, by the limits for {precision}.".format(**report)
        )
        return
    when = f", in step {first['step']}" if first["step"] else ""
    is_module = (
        first["module"] not in ("config", "data", "optimizer") and first["stage"] != "weights"
    )
    where = f"{first['module']}, {first['direction']}" if is_module else f"the {first['stage']}"
    lines = [f"First difference: {where}{when}", f"  {first['detail']}"]
    lines += [f"  Patches: {', '.join(first['patches'])}"] * bool(first["patches"])
    lines += [f"  {first['advice']}"] * bool(first["advice"])
    lines += [f"Then {d['module']}: {d['detail']}" for d in report["differences"][1:][:_FURTHER]]
    if (others := report["other_settings"]) and first["stage"] != "config":
        listed = ", ".join(f"{name} ({a} and {b})" for name, (a, b) in others.items())
        lines.append(f"Other settings that differ: {listed}")
    print("", *map(printable, lines), sep="\n")
