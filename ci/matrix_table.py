"""Turns the results of ci/matrix into the tables of docs/releases.md."""

import re
from typing import Any

START, END = "<!-- Written by ci/matrix. -->", "<!-- End of ci/matrix. -->"
_FEATURE_CELLS = {"passed": "yes", "skipped": "n/a", "deselected": "n/a", "failed": "**failed**"}


def with_tables(page: str, results: dict[str, dict[str, Any]]) -> str:
    before, _, rest = page.partition(START)
    if END not in rest:
        raise ValueError(f"The page lacks the lines {START} and {END} around its tables.")
    return f"{before}{START}\n\n{_tables(results)}\n\n{END}{rest.partition(END)[2]}"


def _tables(results: dict[str, dict[str, Any]]) -> str:
    columns = list(results.values())
    reasons: list[str] = []

    def patch_cell(outcome: str) -> str:
        if not outcome.startswith("skipped: "):
            return "**not called**" if outcome == "not called" else outcome
        reason = re.sub(r"Megatron \d+\.\d+\.\d+", "the release", outcome.partition(": ")[2])
        if reason not in reasons:
            reasons.append(reason)
        return f"skipped ({reasons.index(reason) + 1})"

    def names(part: str) -> list[str]:
        return list(dict.fromkeys(name for column in reversed(columns) for name in column[part]))

    features = [
        ["Commit", *(column["commit"] for column in columns)],
        ["Python", *(column["python"] for column in columns)],
        ["torch", *(column["torch"] for column in columns)],
        ["Device", *(column["device"] for column in columns)],
        *(
            [name, *(_FEATURE_CELLS.get(c["features"].get(name), "not run") for c in columns)]
            for name in names("features")
        ),
        ["Feature tests", *(summary(c["tests"]) if "tests" in c else "" for c in columns)],
        ["Tests of `tests/parity`", *map(_parity_cell, columns)],
    ]
    patches = [
        [f"`{name}`", *(patch_cell(c["patches"].get(name, "not run")) for c in columns)]
        for name in sorted(names("patches"))
    ]
    notes = "\n".join(f"{number}. {reason}" for number, reason in enumerate(reasons, 1))
    parts = _table(["Feature", *results], features), _table(["Patch", *results], patches), notes
    return "\n\n".join(filter(None, parts))


def summary(counts: dict[str, Any]) -> str:
    skipped = f"{counts['skipped']} skipped" if "skipped" in counts else "skips not counted"
    failed = f", {len(counts['failed'])} failed" if counts["failed"] else ""
    return f"{counts['passed']} passed, {skipped}{failed}"


def _parity_cell(column: dict[str, Any]) -> str:
    if "parity" not in column:
        return "not run"
    commit = column["parity"]["commit"]
    return summary(column["parity"]) + ("" if commit == column["commit"] else f" (at {commit})")


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(f"| {' | '.join(c.replace('|', '&#124;') for c in line)} |" for line in lines)
