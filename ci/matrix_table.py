"""Turns the results of ci/matrix into the tables of docs/releases.md."""

from collections import defaultdict
from itertools import groupby
from typing import Any

START, END = "<!-- Written by ci/matrix. -->", "<!-- End of ci/matrix. -->"
Results = dict[str, dict[str, Any]]


def with_tables(page: str, results: Results) -> str:
    before, _, rest = page.partition(START)
    if END not in rest:
        raise ValueError(f"The page lacks the lines {START} and {END} around its tables.")
    tables = f"{_features(results)}\n\n{_stacks(results)}"
    return f"{before}{START}\n\n{tables}\n\n{END}{rest.partition(END)[2]}"


def _features(results: Results) -> str:
    """Features with the same outcomes share a row."""
    rows = defaultdict(list)
    for name in dict.fromkeys(n for r in reversed(results.values()) for n in r["features"]):
        seen = {version: r["features"].get(name, "not run") for version, r in results.items()}
        passed, failed, not_run = (_spans(seen, kind) for kind in ("passed", "failed", "not run"))
        notes = [passed, failed and f"**failed** on {failed}", not_run and f"not run on {not_run}"]
        rows["; ".join(filter(None, notes)) or "none"].append(name)
    lines = [[releases, "; ".join(names)] for releases, names in sorted(rows.items())]
    return _table(["Passes on", "Features"], lines)


def _spans(seen: dict[str, str], outcome: str) -> str:
    runs = [list(run) for kind, run in groupby(seen, seen.get) if kind == outcome]
    ends = [dict.fromkeys(v.rpartition(".")[0] for v in (run[0], run[-1])) for run in runs]
    return ", ".join(map(" to ".join, ends))


def _stacks(results: Results) -> str:
    rows = defaultdict(list)
    for version, r in results.items():
        rows[r["python"], r["torch"], r["device"]].append(version)
    lines = [[", ".join(versions), *stack] for stack, versions in rows.items()]
    return _table(["Tested megatron-core", "Python", "torch", "Device"], lines)


def summary(counts: dict[str, Any]) -> str:
    skipped = f"{counts['skipped']} skipped" if "skipped" in counts else "skips not counted"
    failed = f", {len(counts['failed'])} failed" if counts["failed"] else ""
    return f"{counts['passed']} passed, {skipped}{failed}"


def _table(head: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(c.replace('|', '&#124;') for c in row)} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])
