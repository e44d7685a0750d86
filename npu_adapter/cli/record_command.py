"""``npu-adapter record --out FOLDER [--against FOLDER] COMMAND ARGS``"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from npu_adapter.cli.exec_command import cannot_start
from npu_adapter.comparing.start import Request
from npu_adapter.errors import AdapterError
from npu_adapter.launch import environment, process

_STEPS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument(
        "--against", metavar="FOLDER", help="give each layer the inputs of this record"
    )
    parser.add_argument(
        "--steps", type=int, metavar="N", help=f"default: {_STEPS}, or those of --against"
    )
    parser.add_argument("--emulate", action="store_true", help="run on emulated NPUs")
    parser.add_argument("job", nargs=argparse.PARSER, metavar="COMMAND", help="and its arguments")


def execute(args: argparse.Namespace) -> int:
    from npu_adapter.comparing.files import Record, manifests_in

    if args.steps is not None and args.steps < 1:
        raise AdapterError(f"--steps is {args.steps}. Record at least one step.")
    against = Record(os.path.abspath(args.against)) if args.against is not None else None
    if against and against.about["against"]:
        raise AdapterError(
            f"{args.against} was itself recorded --against another record, and holds no inputs of "
            "layers. Name that other one."
        )
    environ = environment.for_command(args.emulate, even_if_off=True)
    out = _empty_folder(args.out)
    steps = args.steps or (against.steps if against else _STEPS)
    request = Request(str(out), str(against.folder) if against else None, steps)
    try:
        status = process.call(args.job, environ | request.as_variables())
    except (OSError, ValueError) as error:
        return cannot_start(args.job[0], error)
    if ranks := len(manifests_in(out)):
        said = f"npu-adapter: {args.out} holds the record of {ranks} rank{'s' * (ranks > 1)}."
        print(said + " The job failed, so it may be short." * bool(status), file=sys.stderr)
    elif not status:
        raise AdapterError(
            "the command ended, and nothing was recorded. It must train one of Megatron's language "
            "models for at least one optimizer step, and must not replace PYTHONPATH."
        )
    return status


def _empty_folder(name: str) -> Path:
    """Several nodes may share it: none writes before all have started."""
    folder = Path(os.path.abspath(name))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise AdapterError(f"--out {name} is not empty. Name a new folder.")
    except OSError as error:
        raise AdapterError(f"cannot make the folder {name}: {error.strerror}.") from None
    if not os.access(folder, os.W_OK):
        raise AdapterError(f"cannot write to {name}. Name another folder.")
    return folder
