"""Tests Megatron releases. With --update, it writes the support table of docs/releases.md.

Each release runs the tests that are marked `feature`, and every patch must be called in them,
unless it or its own tests are bound to other releases. Arguments after -- go to pytest. They choose
a subset, which need not call every patch.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ci.matrix_table import summary, with_tables
from tests.support import calls
from tests.support.ranks import ROOT

RESULTS = ROOT / "ci" / "matrix-results.json"
PAGE = ROOT / "docs" / "releases.md"
PYTEST = "-m pytest -p ci.matrix_plugin -q --tb=short --show-capture=no -n auto --dist loadfile"
# As testpaths, so that a path among the user's arguments takes their place.
_OF_PATCHES = "--override-ini=testpaths=tests/parity tests/unit/patches"
FEATURES = ["-mfeature", f"{_OF_PATCHES} tests/releases tests/training/test_pretrain.py"]
PARITY = ["-mnot slow", f"{_OF_PATCHES} tests/training/test_real_sizes.py"]
# Files for new releases run whole, since only here can they be caught without a reference.
AFTER_FEATURES = "-mnot slow and (new_releases or not feature)"

Result = dict[str, Any]


def known_versions() -> list[str]:
    lines = (ROOT / "ci" / "environment-releases.txt").read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


def version_of(release: str) -> str:
    for version in known_versions():
        if release in (version, version.rpartition(".")[0]):
            return version
    raise argparse.ArgumentTypeError(f"choose from {', '.join(known_versions())}")


def commit_under_test() -> str:
    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()

    ours = (f":!{path.relative_to(ROOT)}" for path in (RESULTS, PAGE))
    changes = git("status", "--porcelain", "--", ".", *ours)
    return git("rev-parse", "--short=7", "HEAD") + ("-dirty" if changes else "")


def read_all(folder: str) -> list[Any]:
    return [json.loads(path.read_text()) for path in sorted(Path(folder).iterdir())]


def run_pytest(version: str, arguments: list[str], **env: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        status = subprocess.run(
            ["ci/environment", version, *PYTEST.split(), *arguments],
            cwd=ROOT,
            env={**os.environ, **env, "MATRIX_RESULTS": folder},
        ).returncode
        processes = read_all(folder)
    tests: dict[str, Result] = {}
    for process in processes:
        for name, test in process["tests"].items():
            if name not in tests or test["outcome"] != "not run":
                tests[name] = test
    # 5 is for no test at all, which a subset may leave of the features or of the parity tests.
    if not processes or not (status in (0, 5) or (status == 1 and tally(tests)["failed"])):
        sys.exit(f"The tests of {version} did not run to the end. Its results are unchanged.")
    return {**processes[0], "tests": tests}


def tally(tests: dict[str, Result]) -> Result:
    outcomes = [test["outcome"] for test in tests.values()]
    return {
        "passed": outcomes.count("passed"),
        "skipped": outcomes.count("skipped"),
        "failed": [name for name, t in tests.items() if t["outcome"] in ("failed", "not run")],
    }


def run_features(version: str, subset: Sequence[str]) -> tuple[Result, dict[str, Result]]:
    """The release's column of the table, and each test's outcome."""
    with tempfile.TemporaryDirectory() as folder:
        result = run_pytest(version, [*FEATURES, *subset], **{calls.VARIABLE: folder})
        reports = read_all(folder)
    tests = result["tests"]
    outcomes: dict[str, set[str]] = {}
    for test in tests.values():
        if test["feature"]:
            outcomes.setdefault(test["feature"], set()).add(test["outcome"])
    worst_first = ["failed", "not run", "passed", "skipped", "deselected"]
    features = {name: min(seen, key=worst_first.index) for name, seen in outcomes.items()}
    patches = without_untested(merge(reports), tests)
    return {**result, "tests": tally(tests), "features": features, "patches": patches}, tests


def without_untested(patches: dict[str, str], tests: dict[str, Result]) -> dict[str, str]:
    """Mark the uncalled patches whose own feature tests are all bound to other releases."""

    def is_untested(name: str) -> bool:
        file = f"/test_{name}.py::"
        seen = {t["outcome"] for test, t in tests.items() if file in test and t["feature"]}
        return bool(seen) and seen <= {"skipped", "deselected"}

    return {
        name: "not tested" if seen == "not called" and is_untested(name) else seen
        for name, seen in patches.items()
    }


def merge(reports: list[dict[str, str]]) -> dict[str, str]:
    """One call anywhere counts. Otherwise a patch is excused only if every run with it on is."""
    merged = {}
    for name in sorted({name for report in reports for name in report}):
        seen = {report[name] for report in reports if name in report} - {"disabled"}
        otherwise = min(seen, default="not called")
        merged[name] = next((s for s in ("called", "not called") if s in seen), otherwise)
    return merged


def run_parity(version: str, subset: Sequence[str], done: dict[str, Result]) -> Result:
    """The feature tests in `done` are counted, and not run again."""
    tests = run_pytest(version, [*PARITY, *([AFTER_FEATURES] if done else []), *subset])["tests"]
    left_out = [name for name in done if tests.get(name, {}).get("outcome") == "deselected"]
    return tally(tests | {name: done[name] for name in left_out})


def repeat_failed(version: str, earlier: Result) -> Result:
    again = run_parity(version, earlier["failed"], {})
    counts = {kind: earlier[kind] + again[kind] for kind in ("passed", "skipped")}
    return {**earlier, **again, **counts}


def uncalled(result: Result) -> list[str]:
    if not result["patches"]:
        return ["no test trained a model, so no patch is called"]
    return [
        f"{name} is never called: train with it in tests/parity/test_{name}.py, in a test that is "
        "marked feature"
        for name, seen in result["patches"].items()
        if seen == "not called"
    ]


def stored_results() -> dict[str, Result]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def store(version: str, result: Result) -> None:
    results = {**stored_results(), version: result}
    results = {version: results[version] for version in known_versions() if version in results}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    PAGE.write_text(with_tables(PAGE.read_text(), results))


def check(version: str, options: argparse.Namespace, subset: Sequence[str]) -> list[str]:
    """Test one release, and return its problems."""
    result = stored_results().get(version, {})
    stamp = {"commit": commit_under_test()} if options.update else {}
    tallies = {}
    done: dict[str, Result] = {}
    if not (options.failed and "tests" in result) or result["tests"]["failed"] or uncalled(result):
        column, done = run_features(version, subset)
        result |= {**column, **stamp}
        tallies["features"] = result["tests"]
    if options.failed and result.get("parity", {}).get("failed"):
        tallies["parity"] = result["parity"] = repeat_failed(version, result["parity"])
    elif options.parity and not (options.failed and "parity" in result):
        tallies["parity"] = result["parity"] = {**run_parity(version, subset, done), **stamp}
    if options.update:
        store(version, result)
    for part, counts in tallies.items():
        print(f"{version} {part}: {summary(counts)}", flush=True)
    problems = [name for counts in tallies.values() for name in counts["failed"]]
    if not subset:
        return [*dict.fromkeys(problems), *uncalled(result)]
    print("called:", ", ".join(n for n, seen in result["patches"].items() if seen == "called"))
    has_run = problems or any(counts["passed"] for counts in tallies.values())
    return problems if has_run else ["the arguments for pytest leave no test to run"]


def main() -> None:
    parser = argparse.ArgumentParser("ci/matrix", description=__doc__)
    parser.add_argument("releases", nargs="*", type=version_of, help="such as 0.21; default: all")
    parser.add_argument("--parity", action="store_true", help="run all of tests/parity as well")
    parser.add_argument("--failed", action="store_true", help="repeat only the stored failures")
    parser.add_argument("--update", action="store_true", help="store the results and the table")
    end = [*sys.argv, "--"].index("--")
    options, subset = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    if subset and (options.update or options.failed):
        parser.error("--update and --failed are for whole runs: drop them, or what follows --")
    found = []
    for version in options.releases or known_versions():
        print(f"=== megatron-core {version}", flush=True)
        found += [f"{version}: {problem}" for problem in check(version, options, subset)]
    if found:
        sys.exit("\n".join(["The matrix failed:", *found]))


if __name__ == "__main__":
    main()
