"""``npu-adapter import MODEL CHECKPOINT``"""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from npu_adapter.cli.output import add_json_option, print_json
from npu_adapter.converting import launcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="MODEL", help="a Hugging Face folder")
    parser.add_argument("target", type=Path, metavar="CHECKPOINT", help="a new or empty folder")
    parser.add_argument(
        "--tp",
        type=int,
        default=1,
        metavar="N",
        help="pad the heads and the vocabulary with zeros where N ranks do not divide them",
    )
    add_json_option(parser)


def execute(args: argparse.Namespace) -> int:
    report = launcher.import_model(args.source, args.target, args.tp)
    if args.json:
        print_json(report)
    else:
        print(shlex.join(report["flags"]))
    return 0
