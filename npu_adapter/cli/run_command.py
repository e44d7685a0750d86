"""``npu-adapter run SCRIPT ARGS``"""

from __future__ import annotations

import argparse
import os
import sys
from typing import NoReturn

from npu_adapter.errors import AdapterError
from npu_adapter.launch import dry_run, script
from npu_adapter.patching.activation import activate
from npu_adapter.settings import read_flag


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


def execute(args: argparse.Namespace) -> int:
    path, *arguments = args.job[1:] if args.job[0] == "--" and args.job[1:] else args.job
    if args.is_module and not all(part.isidentifier() for part in path.split(".")):
        _refuse(f"{path!r} is not a module's name. Leave out -m to run a file.")
    if not args.is_module and not os.path.isfile(path):
        _refuse(f"there is no file {path!r}. Give the path of a Python script.")
    if not args.emulate and (args.ranks is not None or args.json):
        _refuse(
            "--ranks and --json belong to a dry run. Add --emulate, or start ranks with torchrun."
        )
    if args.ranks is not None and args.ranks < 1:
        _refuse("--ranks must be at least 1.")
    launched = "LOCAL_RANK" in os.environ
    if launched and (args.ranks is not None or args.json):
        _refuse("a launcher has started the ranks already. Leave out --ranks and --json.")
    try:
        if args.emulate:
            if not read_flag(os.environ, "NPU_ADAPTER", default=True):
                _refuse("NPU_ADAPTER=0 turns the emulator off too. Unset it for a dry run.")
            os.environ["NPU_ADAPTER_EMULATE"] = "1"
            if not launched:
                job = [*(["-m"] if args.is_module else []), "--", path, *arguments]
                return dry_run.launch(job, args.ranks or 1, args.json)
        script.prepare(path, arguments, args.is_module)
        activate()
        spec = script.find_main(path) if args.is_module else None
    except AdapterError as error:
        _refuse(str(error))
    with dry_run.reporting():
        script.run_as_main(spec)
    return 0


def _refuse(message: str) -> NoReturn:
    print(f"npu-adapter: {message}", file=sys.stderr)
    sys.exit(2)
