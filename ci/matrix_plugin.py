"""The pytest plugin through which ci/matrix learns each test's outcome.

Each process that runs tests leaves a file, in which the tests of other workers are "not run".
"""

import json
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import pytest
from packaging.version import Version

from tests.support import ranks

_tests: dict[str, dict[str, Any]] = {}


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        _tests[report.nodeid] = {"feature": None, "outcome": report.outcome}


def pytest_deselected(items: list[pytest.Item]) -> None:
    for item in items:
        if mark := item.get_closest_marker("feature"):
            _tests[item.nodeid] = {"feature": mark.args[0], "outcome": "deselected"}


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:
        mark = item.get_closest_marker("feature")
        _tests[item.nodeid] = {"feature": mark and mark.args[0], "outcome": "not run"}
    # Elsewhere such tests borrow another release, which would be credited to this one.
    if ranks.training_path():
        ranks.training_path = lambda: pytest.skip("this wheel holds no megatron.training")


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    # The process that only directs the workers has collected nothing.
    if report.nodeid in _tests and (report.when == "call" or not report.passed):
        _tests[report.nodeid]["outcome"] = report.outcome


def pytest_sessionfinish() -> None:
    result = {
        "python": ".".join(platform.python_version_tuple()[:2]),
        "torch": "{0.major}.{0.minor}".format(Version(metadata.version("torch"))),
        "device": "NPU" if ranks.has_npu() else "emulator",
        "tests": _tests,
    }
    Path(os.environ["MATRIX_RESULTS"], f"{os.getpid()}.json").write_text(json.dumps(result))
