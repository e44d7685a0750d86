"""``npu-adapter list``"""

from __future__ import annotations

import argparse

from npu_adapter.cli.output import add_json_option, print_json, print_table, printable
from npu_adapter.patching.facts import describe_all_here
from npu_adapter.settings import DISABLE

add_arguments = add_json_option


def execute(args: argparse.Namespace) -> int:
    patches = describe_all_here()
    if args.json:
        print_json(patches)
        return 0
    print_table([(p["name"], p["state"], p["summary"]) for p in patches], ("PATCH", "STATE", "JOB"))
    print()
    off = [patch for patch in patches if patch["state"] in ("disabled", "skipped")]
    for line in dict.fromkeys(f"{patch['state']}: {patch['reason']}" for patch in off):
        print(printable(line))
    if any(patch["state"] == "pending" for patch in patches):
        print("pending: applied when its module is imported; npu-adapter doctor tries that")
    print(f"{DISABLE}=NAME turns a patch off, and npu-adapter explain NAME tells more.")
    return 0
