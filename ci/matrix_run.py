"""Tests Megatron releases, and writes the support table of docs/releases.md from the results.

Each release runs the tests that are marked `feature`, and every patch must be called in them or
be skipped. Releases that are not named keep their results.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ci.matrix_table import with_tables
from tests.support import calls
from tests.support.ranks import ROOT

RESULTS = ROOT / "ci" / "matrix-results.json"
PAGE = ROOT / "docs" / "releases.md"
FEATURES = ["-m", "feature", "tests/releases", "tests/training/test_pretrain.py"]
PARITY = ["-m", "not slow", "tests/parity"]

Result = dict[str, Any]


def known_versions() -> list[str]:
    lines = (ROOT / "ci" / "environment-releases.txt").read_text().splitlines()
    return [line for line in lines if not line.startswith("#")]


def version_of(release: str) -> str:
    for version in known_versions():
        if release in (version, version.rpartition(".")[0]):
            return version
    raise argparse.ArgumentTypeError(f"choose from {', '.join(known_versions())}")


def run_pytest(version: str, arguments: list[str], **env: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result")
        command = ["ci/environment", version, "-m", "pytest", "-p", "ci.matrix_plugin", "-q"]
        status = subprocess.run(
            [*command, "--tb=short", "--show-capture=no", *arguments],
            cwd=ROOT,
            env={**os.environ, **env, "MATRIX_RESULT": str(result)},
        ).returncode
        if status not in (0, 1) or not result.exists():
            sys.exit(f"The tests of {version} did not run to the end. Its results are unchanged.")
        return json.loads(result.read_text())


def run_features(version: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        result = run_pytest(version, FEATURES, **{calls.VARIABLE: folder})
        reports = [json.loads(path.read_text()) for path in Path(folder).iterdir()]
    outcomes: dict[str, set[str]] = {}
    for test in result.pop("tests").values():
        outcomes.setdefault(test["feature"], set()).add(test["outcome"])
    worst_first = ["failed", "not run", "passed", "skipped"]
    features = {name: min(seen, key=worst_first.index) for name, seen in outcomes.items()}
    return {**result, "features": features, "patches": merge_reports(reports)}


def merge_reports(reports: list[dict[str, str]]) -> dict[str, str]:
    """One call anywhere counts. Otherwise a patch is excused only if every run skipped it."""
    merged = {}
    for name in sorted({name for report in reports for name in report}):
        seen = {report[name] for report in reports if name in report}
        merged[name] = next((s for s in ("called", "not called") if s in seen), min(seen))
    return merged


def run_parity(version: str, earlier: Result | None = None) -> Result:
    """Run the parity test of every patch, or only those that failed `earlier`."""
    tests = run_pytest(version, earlier["failed"] if earlier else PARITY)["tests"]
    outcomes = [test["outcome"] for test in tests.values()]
    return {
        "passed": outcomes.count("passed") + (earlier["passed"] if earlier else 0),
        "failed": [name for name, t in tests.items() if t["outcome"] in ("failed", "not run")],
    }


def problems(result: Result) -> list[str]:
    return [
        *(name for name, seen in result["features"].items() if seen in ("failed", "not run")),
        *(
            f"{name} is never called: reach it in tests/releases/test_features.py"
            for name, seen in result["patches"].items()
            if seen == "not called"
        ),
        *result.get("parity", {}).get("failed", []),
    ]


def stored_results() -> dict[str, Result]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def store(version: str, news: Result) -> Result:
    results = stored_results()
    results[version] = {**results.get(version, {}), **news}
    results = {version: results[version] for version in known_versions() if version in results}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    PAGE.write_text(with_tables(PAGE.read_text(), results))
    return results[version]


def main() -> None:
    parser = argparse.ArgumentParser("ci/matrix", description=__doc__)
    parser.add_argument("releases", nargs="*", type=version_of, help="such as 0.21; default: all")
    parser.add_argument("--parity", action="store_true", help="run all of tests/parity as well")
    parser.add_argument("--failed", action="store_true", help="repeat only what failed last time")
    options = parser.parse_args()
    found = []
    for version in options.releases or known_versions():
        print(f"=== megatron-core {version}", flush=True)
        result = stored_results().get(version)
        if not (options.failed and result) or problems({**result, "parity": {}}):
            result = store(version, run_features(version))
        if options.failed and result.get("parity", {}).get("failed"):
            result = store(version, {"parity": run_parity(version, result["parity"])})
        elif options.parity and not (options.failed and "parity" in result):
            result = store(version, {"parity": run_parity(version)})
        found += [f"{version}: {problem}" for problem in problems(result)]
    if found:
        sys.exit("\n".join(["The matrix failed:", *found]))


if __name__ == "__main__":
    main()
