"""Rewrites the tables of docs/ that come from the patches and from stored results.

`make docs` runs it.
"""

import argparse
import json
import os
import re
import sys
from collections import defaultdict
from pathlib import Path

os.environ["NPU_ADAPTER"] = "0"

from npu_adapter.mcore.options.declarations import (
    Flag,
    MindSpeedFlag,
    Refusal,
    Replacement,
    SpeedOnly,
)
from npu_adapter.patching.catalogue import built_in_patches, patch_modules
from npu_adapter.patching.facts import releases_of

DOCS = Path(__file__).parents[1] / "docs"
FAMILIES = Path(__file__).with_name("families-results.json")
START = "<!-- Generated from {} by `make docs`. -->\n"
END = "<!-- End of the generated part. -->\n"
KINDS = {
    "device": "The device",
    "kernels": "Kernels",
    "te": "In place of TransformerEngine and Apex",
    "features": "Features",
    "frameworks": "Frameworks",
}
INPUTS = {"text": "", "images": "With images: ", "task": "`megatron rlhf`: "}
FIXES = """## Fixes of errors and hangs

These occur on any device. [Fixes that change results](differences.md) have their own page."""
# Parts of the options' messages that the page's introduction, or the row's condition, has.
SAID_ONCE = re.compile(
    r"(, )?on a host without TransformerEngine"
    r"|; or set NPU_ADAPTER_FP8_AS_BF16=1 .*"
    r"|(?<=in FP8), on an A5"
    r"|2D tensor parallelism \(tp_2d\) does not work with it: "
)


def table(heads, rows):
    lines = ["| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def code(names, between=", "):
    return between.join(f"`{name}`" for name in names)


def flags_as_code(text):
    return re.sub(r"--[\w-]+", r"`\g<0>`", text)


def job(patch):
    needs = f" Needs {code(patch.needs)}." if patch.needs else ""
    return patch.reason + needs + ("" if patch.default else " **Off by default.**")


def patch_tables(patches):
    kinds = defaultdict(list)
    for patch in patches:
        kinds[patch_modules()[patch.name].split(".")[-2]].append(patch)
    fixes = [patch for patch in kinds.pop("fixes") if not patch.fix.differs]
    parts = [
        f"## {title}\n\n" + table(("Patch", "Job"), [(f"`{p.name}`", job(p)) for p in kinds[kind]])
        for kind, title in KINDS.items()
    ]
    return "\n\n".join([*parts, FIXES, fix_table(fixes, "Job", job)])


def link(reference):
    page = f"pull/{reference[1:]}" if reference.startswith("#") else f"commit/{reference}"
    return f"[{reference}](https://github.com/NVIDIA/Megatron-LM/{page})"


def fix_table(patches, head, text_of):
    rows = [
        (f"`{p.name}`", releases_of(p), text_of(p), ", ".join(map(link, p.fix.upstream)))
        for p in patches
    ]
    return table(("Patch", "Releases", head, "Upstream"), rows)


def difference_table(patches):
    fixes = [patch for patch in patches if patch.fix and patch.fix.differs]
    return fix_table(fixes, "Without the fix", lambda patch: flags_as_code(patch.fix.differs))


def declared(patch, kind):
    return [option for option in patch.options if isinstance(option, kind)]


def use_of(option):
    text = f"`{option.option}`"
    if option.option.startswith("--no-"):
        return text
    if option.values:
        return f"{text} {code(option.values, ' or ')}"
    return f"{text} other than {code(option.allowed, ' or ')}" if option.allowed else text


def condition_of(option):
    words = getattr(option.only_if, "words", "in some jobs") if option.only_if else ""
    return SAID_ONCE.sub("", words) or "always"


def class_table(patches, kind, head, text_of):
    uses = defaultdict(list)
    # The others' entries concern only those who use their feature.
    for patch in sorted(patches, key=lambda patch: patch.name != "unsupported"):
        for option in declared(patch, kind) if patch.default else ():
            text = flags_as_code(SAID_ONCE.sub("", text_of(option)))
            uses[condition_of(option), text].append(use_of(option))
    conditions = defaultdict(list)
    for (condition, text), found in uses.items():
        conditions[", ".join(dict.fromkeys(found)), text].append(condition)
    rows = [(names, "; or ".join(when), text) for (names, text), when in conditions.items()]
    return table(("Option", "When", head), rows)


def option_tables(patches):
    speed_only = class_table(patches, SpeedOnly, "Instead", lambda option: option.instead)
    refused = class_table(patches, Refusal, "Why", lambda option: option.why)
    return f"## Options that change only speed\n\n{speed_only}\n\n## Refused options\n\n{refused}"


def mindspeed_tables(patches):
    taken_over = {flag.option for p in patches if p.default for flag in declared(p, Flag)}
    accepted, refused = defaultdict(list), defaultdict(list)
    for patch in patches:
        for flag in declared(patch, MindSpeedFlag):
            accepted[flag.means].append(flag.use)
        for replacement in declared(patch, Replacement):
            refused[replacement.advice] += replacement.uses

    def rows(uses_by_text):
        left = {
            text: [u for u in uses if u not in taken_over] for text, uses in uses_by_text.items()
        }
        return [(code(uses), flags_as_code(text)) for text, uses in left.items() if uses]

    return (
        f"## Read as Megatron's\n\n{table(('Flag', 'Read as'), rows(accepted))}\n\n"
        f"## To be changed\n\n{table(('Flag', 'What to do'), rows(refused))}"
    )


def family_table(_):
    """A release is listed for a family only if its test has passed there in every layout."""
    results = json.loads(FAMILIES.read_text(encoding="utf-8"))
    runs = [run for row in results.values() for run in row["releases"].values()]
    passed = {layout: "passed" for run in runs for layout in run}
    names = defaultdict(list)
    for name, row in results.items():
        releases = [v.rpartition(".")[0] for v, run in row["releases"].items() if run == passed]
        if releases:
            kind = list(INPUTS).index(row["kind"])
            names[kind, row["flags"], ", ".join(sorted(releases))].append(name)
    rows = [
        (list(INPUTS.values())[kind] + ", ".join(found), releases, flags)
        for (kind, flags, releases), found in sorted(names.items())
    ]
    return table(("Tested", "Megatron", "Needs"), rows)


PAGES = {
    "frameworks.md": family_table,
    "patches.md": patch_tables,
    "differences.md": difference_table,
    "options.md": option_tables,
    "mindspeed.md": mindspeed_tables,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if outdated")
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of the pages")
    args = parser.parse_args()
    patches, outdated = built_in_patches(), []
    for name, generate in PAGES.items():
        page = args.docs / name
        old = page.read_text(encoding="utf-8")
        start = START.format(f"ci/{FAMILIES.name}" if generate is family_table else "patches/")
        before, _, rest = old.partition(start)
        _, found, after = rest.partition(END)
        if not found:
            sys.exit(f"{page} has lost a marker. Restore these two lines:\n{start}{END}")
        new = f"{before}{start}\n{generate(patches)}\n\n{END}{after}"
        if new != old:
            outdated.append(name)
            if not args.check:
                page.write_text(new, encoding="utf-8")
    if args.check and outdated:
        sys.exit(f"Outdated: {', '.join(outdated)}. Run make docs (python ci/pages.py).")


if __name__ == "__main__":
    main()
