"""``npu-adapter run SCRIPT ARGS``"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable

from npu_adapter.cli.output import print_json
from npu_adapter.cli.reports import print_dry_run
from npu_adapter.errors import AdapterError
from npu_adapter.launch import dry_run, environment, script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--emulate", action="store_true", help="dry-run on emulated NPUs, and report what it used"
    )
    parser.add_argument("--ranks", type=int, metavar="N", help="ranks of the dry run (default: 1)")
    parser.add_argument(
        "--json",
        action="store_true",
        help="print the report as JSON, and the job's output to stderr",
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="SCRIPT is a module, as for python -m"
    )
    # One argument, so that all that follows the script stays the script's, even "--".
    parser.add_argument("job", nargs=argparse.PARSER, metavar="SCRIPT", help="and its arguments")


def execute(args: argparse.Namespace) -> int | Callable[[], None]:
    path, *arguments = args.job
    is_launched = "LOCAL_RANK" in os.environ
    if mistake := _mistake(args, path, is_launched):
        raise AdapterError(mistake)
    job = path, arguments, args.is_module
    if is_launched or not args.emulate:
        os.environ.update(environment.for_job(args.emulate))
        return script.load(*job)
    report = dry_run.run(job, args.ranks or 1, sys.stderr if args.json else sys.stdout)
    if args.json:
        print_json(report)
    elif report["ranks"]:
        print_dry_run(report["ranks"], report["failure"])
    if report["failure"]:
        print(f"npu-adapter: {report['failure']}.", file=sys.stderr)
    return int(bool(report["failure"]))


def _mistake(args: argparse.Namespace, path: str, is_launched: bool) -> str | None:
    if args.is_module and not all(part.isidentifier() for part in path.split(".")):
        return f"{path!r} is not a module's name. Leave out -m to run a file."
    if not args.is_module and not os.path.isfile(path):
        return f"there is no file {path!r}. Give the path of a Python script."
    if args.ranks is None and not args.json:
        return None
    if not args.emulate:
        return "--ranks and --json belong to a dry run. Add --emulate, or use torchrun."
    if is_launched:
        return "a launcher has started the ranks already. Leave out --ranks and --json."
    return "--ranks must be at least 1." if args.ranks is not None and args.ranks < 1 else None
