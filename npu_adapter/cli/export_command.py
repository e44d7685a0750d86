"""``npu-adapter export CHECKPOINT MODEL``"""

from __future__ import annotations

import argparse
from pathlib import Path

from npu_adapter.cli.output import add_json_option, print_json, printable
from npu_adapter.converting import launcher


def add_arguments(parser: argparse.ArgumentParser) -> None:
    saved = "the folder of --save, or one of its iterations"
    parser.add_argument("source", type=Path, metavar="CHECKPOINT", help=saved)
    parser.add_argument("target", type=Path, metavar="MODEL", help="a new or empty folder")
    parser.add_argument(
        "--like",
        type=Path,
        metavar="FOLDER",
        help="take the config and the tokenizer from here, not from the job's --tokenizer-model",
    )
    add_json_option(parser)


def execute(args: argparse.Namespace) -> int:
    report = launcher.export_model(args.source, args.target, args.like)
    if args.json:
        print_json(report)
    else:
        print(printable("Exported {checkpoint} to {model}, as {model_type}.".format(**report)))
    return 0
