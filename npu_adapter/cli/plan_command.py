"""``npu-adapter plan --ranks N SCRIPT ARGS``"""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
from pathlib import Path

from npu_adapter.cli import reports
from npu_adapter.cli.output import add_json_option, print_json
from npu_adapter.errors import AdapterError
from npu_adapter.planning import estimate, launcher, layouts, summary

MOST_RANKS = 16384
_PICTURES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, default=1, metavar="N", help="the job's ranks")
    parser.add_argument("--chip", type=str.upper, choices=estimate.CHIPS, default="A2")
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="FLAG=A,B",
        help="plan each value of one of the script's flags, and rank the layouts; may be repeated",
    )
    parser.add_argument("--plot", metavar="FILE", help="draw memory over a step (matplotlib)")
    add_json_option(parser)
    parser.add_argument("job", nargs=argparse.PARSER, metavar="SCRIPT", help="and its arguments")


def execute(args: argparse.Namespace) -> int:
    script, *arguments = args.job
    _check(args, script)
    candidates = layouts.expand(arguments, args.vary)
    chip = estimate.CHIPS[args.chip]
    outcomes = launcher.run(script, args.ranks, chip, [layout.arguments for layout in candidates])
    plans = summary.ranked(candidates, outcomes, chip)
    best = plans[0]
    if "error" in best and not args.vary:
        print(best.get("details", ""), end="", file=sys.stderr)
        raise AdapterError(best["error"])
    if args.json:
        print_json({**best, "layouts": plans} if args.vary else best)
    elif args.vary:
        reports.print_ranking(plans)
    else:
        reports.print_plan(best)
    if "error" in best:
        raise AdapterError("no layout could be planned.")
    if args.plot:
        from npu_adapter.planning import plot

        plot.draw(best, args.plot)
    return int(not best["fits"])


def _check(args: argparse.Namespace, script: str) -> None:
    """Refuse what can be refused before minutes are spent."""
    if not os.path.isfile(script):
        raise AdapterError(f"there is no file {script!r}. Give the path of a Python script.")
    if not 1 <= args.ranks <= MOST_RANKS:
        raise AdapterError(f"--ranks is {args.ranks}. A plan has from 1 to {MOST_RANKS} ranks.")
    summary.buffer_bytes()
    if not args.plot:
        return
    if importlib.util.find_spec("matplotlib") is None:
        raise AdapterError("--plot needs matplotlib: pip install matplotlib, or the extra 'plot'.")
    picture = Path(args.plot)
    if picture.suffix.lower() not in _PICTURES or not os.access(picture.parent, os.W_OK):
        raise AdapterError(
            f"--plot cannot write {args.plot!r}. Name a {', '.join(_PICTURES)} file in a folder "
            "that exists."
        )
