"""Parses the command line. Each command is a module with `add_arguments` and `execute`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from npu_adapter.errors import AdapterError
from npu_adapter.version import __version__

COMMANDS = {
    "doctor": "check that this machine's versions and settings fit together",
    "list": "list the patches, and their state here",
    "explain": "tell why a patch exists, what it replaces, and how to switch it",
    "scan": "find what is CUDA-specific in a script or package, without running it",
    "check": "test a card: the kernels, the RNG, collectives, a training step and a resume",
    "run": "run an unedited script under the adapter, or dry-run it on the emulator",
    "plan": "tell whether a full-size job fits, and estimate its speed, on shapes alone",
    "exec": "run any command, with the adapter in every Python process that it starts",
    "record": "record a few steps of any command, on a GPU host or on NPUs",
    "compare": "name the first thing that differs between two records, or two training logs",
    "import": "turn a Hugging Face model into a pretrain_gpt.py checkpoint, and print its flags",
    "export": "turn a pretrain_gpt.py checkpoint into a Hugging Face model",
}
EXIT_CODES = "exit status: 0 all is well, 1 problems were found, 2 the command could not be done"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="npu-adapter", description="Stock Megatron on Ascend NPUs.", epilog=EXIT_CODES
    )
    parser.add_argument("--version", action="version", version=f"npu-adapter {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, summary in COMMANDS.items():
        module = importlib.import_module(f"npu_adapter.cli.{name}_command")
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        module.add_arguments(subparser)
        subparser.set_defaults(execute=module.execute)
    args = parser.parse_args(arguments)
    if getattr(args, "job", [""])[0] == "--" and args.job[1:]:
        del args.job[0]
    try:
        status = args.execute(args)
        sys.stdout.flush()
    except AdapterError as error:
        print(f"npu-adapter: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # The reader, such as head, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2
    # The user's script runs out here, so that its errors keep their tracebacks.
    return (status() or 0) if callable(status) else status
