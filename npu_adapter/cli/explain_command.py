"""``npu-adapter explain NAME``"""

from __future__ import annotations

import argparse
from typing import Any

from npu_adapter.cli.output import add_json_option, print_json, print_table
from npu_adapter.errors import SettingsError
from npu_adapter.patching.catalogue import built_in_patches
from npu_adapter.patching.facts import describe_all_here
from npu_adapter.settings import normalise_name, suggestion


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a patch, as npu-adapter list names it")
    add_json_option(parser)


def execute(args: argparse.Namespace) -> int:
    name, names = normalise_name(args.name), [patch.name for patch in built_in_patches()]
    if name not in names:
        raise SettingsError(f"{args.name!r} is not a patch. {suggestion(name, names)}")
    patch = next(patch for patch in describe_all_here() if patch["name"] == name)
    if args.json:
        print_json(patch)
        return 0
    print(f"{name}: {patch['summary']}\n\n{patch['why'].replace('``', '')}\n")
    reason = "" if patch["state"] == "applied" else f": {patch['reason']}"
    targets = [
        f"{t['path']} {t['releases'] and '(' + t['releases'] + ')'}" for t in patch["targets"]
    ]
    print_table(
        [
            ("State here", patch["state"] + reason),
            ("Switch", patch["switch"]),
            *(("Supports", releases) for releases in [patch["framework"]] if releases),
            *(_rows_of(patch["fix"]) if patch["fix"] else ()),
            *(("Needs", needed) for needed in patch["needs"]),
            *(("Translates", package) for package in patch["translates"]),
            *(("Stands in for", package) for package in patch["stand_ins"]),
            *(("" if i else "Replaces", target) for i, target in enumerate(targets)),
        ]
    )
    return 0


def _rows_of(fix: dict[str, Any]) -> list[tuple[str, str]]:
    return [
        ("Releases with the fault", fix["releases"]),
        ("Upstream", ", ".join(fix["upstream"]) or "no issue or commit is known"),
        ("Results without it", fix["differs"] or "the same, where the job runs"),
    ]
