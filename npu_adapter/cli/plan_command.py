"""``npu-adapter plan --ranks N COMMAND ARGS``"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from npu_adapter.cli import reports
from npu_adapter.cli.output import add_json_option, print_json
from npu_adapter.errors import AdapterError
from npu_adapter.planning import advice, command, estimate, launcher, layouts, summary
from npu_adapter.scanning.shell_scripts import is_shell_script

MOST_RANKS = 16384
_PICTURES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks", type=int, metavar="N", help="the job's ranks (default: its launcher's, or 1)"
    )
    parser.add_argument("--chip", type=str.upper, choices=estimate.CHIPS, default="A2")
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="FLAG=A,B",
        help="plan each value of one of the script's flags, and rank the layouts; may be repeated",
    )
    parser.add_argument("--plot", metavar="FILE", help="draw memory over a step (matplotlib)")
    parser.add_argument(
        "--no-advice", action="store_true", help="if the job does not fit, look for no change"
    )
    add_json_option(parser)
    parser.add_argument(
        "job",
        nargs=argparse.PARSER,
        metavar="COMMAND",
        help="a Python script, a launcher's line or 'bash train.sh', with its arguments",
    )


def execute(args: argparse.Namespace) -> int:
    _check(args)
    script, arguments = _find_job(args)
    candidates = layouts.expand(arguments, args.vary)
    chip = estimate.CHIPS[args.chip]
    outcomes = launcher.run(script, args.ranks, chip, [layout.arguments for layout in candidates])
    plans = summary.ranked(candidates, outcomes, chip)
    best = plans[0]
    if "error" in best and not args.vary:
        print(best.get("details", ""), end="", file=sys.stderr)
        raise AdapterError(best["error"])
    if best.get("verdict") == summary.TOO_LARGE and not (args.vary or args.no_advice):

        def try_out(ranks: int, arguments: list[str]) -> dict[str, Any]:
            if ranks > MOST_RANKS:
                return {"error": "too many ranks"}
            command.say("the job does not fit, so it is planned again with a change.")
            (tried,) = launcher.run(script, ranks, chip, [arguments])
            return summary.summarize(tried["stages"], chip) if "stages" in tried else tried

        job = outcomes[0]["stages"][0].get("job", {})
        best["smallest_change"] = advice.smallest_change(best, job, arguments, try_out)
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


def _find_job(args: argparse.Namespace) -> tuple[str, list[str]]:
    """This process moves to the job's folder, and `args` are completed from its launcher."""
    if os.path.isfile(args.job[0]) and is_shell_script(args.job[0]):
        options = [word for word in sys.argv[1 : -len(args.job)] if word != "--"]
        raise AdapterError(
            f"{args.job[0]} is a shell script. A plan takes over at its launcher, but its commands "
            "before that do run. To go ahead:\n  "
            + shlex.join(["npu-adapter", *options, "bash", *args.job])
        )
    args.plot = args.plot and os.path.abspath(args.plot)
    job = command.enter(args.job)
    if args.ranks is None and not job.ranks:
        raise AdapterError("the launcher counts the cards of its node. Give --ranks.")
    args.ranks = args.ranks or job.ranks
    if job.ranks > 1 and job.ranks != args.ranks:
        command.say(f"the launcher starts {job.ranks} ranks, and the plan is for {args.ranks}.")
    if job.ranks_per_node > (cards := estimate.CHIPS[args.chip].cards_per_node):
        command.say(
            f"the launcher starts {job.ranks_per_node} ranks on a node, and the plan is for nodes "
            f"of {cards}. Check --chip, which is {args.chip}."
        )
    _check(args)
    return job.program, job.arguments


def _check(args: argparse.Namespace) -> None:
    """Refuse what can be refused before minutes are spent."""
    layouts.expand([], args.vary)
    if args.ranks is not None and not 1 <= args.ranks <= MOST_RANKS:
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
