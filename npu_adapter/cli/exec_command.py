"""``npu-adapter exec COMMAND ARGS``"""

from __future__ import annotations

import argparse
import sys

from npu_adapter.launch import environment, process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--emulate", action="store_true", help="run on emulated NPUs")
    # One argument, so that all that follows the program stays the program's, even "--".
    parser.add_argument("job", nargs=argparse.PARSER, metavar="COMMAND", help="and its arguments")


def execute(args: argparse.Namespace) -> int:
    command, environ = args.job, environment.for_command(args.emulate)
    try:
        process.become(command, environ)
    except (OSError, ValueError) as error:
        return cannot_start(command[0], error)


def cannot_start(program: str, error: OSError | ValueError) -> int:
    if isinstance(error, FileNotFoundError | ValueError):
        return _fail(127, f"there is no command {program!r}. Check its name, and PATH.")
    return _fail(
        126,
        f"cannot run {program!r}: {error.strerror}. Put its interpreter first, as in "
        "'npu-adapter exec python train.py'.",
    )


def _fail(status: int, message: str) -> int:
    """The statuses are a shell's, and so cannot be taken for the command's own."""
    print(f"npu-adapter: {message}", file=sys.stderr)
    return status
