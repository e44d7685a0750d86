from collections import Counter

import pytest

from npu_adapter.patching.releases import NEWEST, OLDEST
from tests.support import cuda, ranks
from tests.support.releases import installed_version, release_of

DEFAULT_RELEASE = (0, 16)

_for_other_releases = set()
#: For each parity file, the tests that must have passed before its lack of a reference counts.
_to_pass = {}


def pytest_configure(config):
    for marker in (
        "megatron(since, until, training): holds only for these releases, and is deselected on "
        "others. With training=True the bounds are on the copy that has megatron.training",
        "old_releases: given to each test that has megatron(until=...), for CI's oldest release",
        "new_releases: given to each test whose megatron(since=...) is after the default release",
        "deterministic: its ranks sum in a fixed order, because it compares bits",
        "feature(name): its row in the table that ci/matrix writes",
    ):
        config.addinivalue_line("markers", marker)


def holds(*, since=None, until=None, training=False):
    release = min(release_of(installed_version(training)), NEWEST)
    first = release_of(since) if since else OLDEST
    return first <= release <= (release_of(until) if until else NEWEST)


@pytest.hookimpl(tryfirst=True)  # Before -m reads the marks.
def pytest_collection_modifyitems(config, items):
    kept, dropped = [], []
    for item in items:
        marks = list(item.iter_markers("megatron"))
        if any(mark.kwargs.get("until") and not mark.kwargs.get("training") for mark in marks):
            item.add_marker("old_releases")
        firsts = [mark.kwargs.get("since") for mark in marks if not mark.kwargs.get("training")]
        if any(first and release_of(first) > DEFAULT_RELEASE for first in firsts):
            item.add_marker("new_releases")
        (kept if all(holds(*mark.args, **mark.kwargs) for mark in marks) else dropped).append(item)
    _for_other_releases.update(item.nodeid for item in dropped)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
    # These choose among a file's tests before they are collected.
    if not (config.getoption("lf", False) or any("::" in path for path in config.args)):
        _note_parity_tests(kept, dropped)


def _note_parity_tests(kept, dropped):
    """On another release than the default, a dropped test may be the one with the reference."""
    is_default = release_of(installed_version()) == DEFAULT_RELEASE
    excused = set() if is_default else {item.path for item in dropped}
    for path in {item.path for item in kept if item.path.parent.name == "parity"} - excused:
        tests = [item for item in kept if item.path == path]
        quick = [item for item in tests if not item.get_closest_marker("slow")]
        _to_pass[path] = {item.nodeid for item in quick or tests}


@pytest.fixture(autouse=True)
def sums_in_the_order_that_a_test_asks_for(request, monkeypatch):
    is_marked = bool(request.node.get_closest_marker("deterministic"))
    monkeypatch.setattr(ranks, "is_deterministic", is_marked)


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        for tests in _to_pass.values():
            tests.discard(report.nodeid)


@pytest.fixture(scope="module", autouse=True)
def a_parity_file_runs_a_reference(request):
    before = ranks.comparisons
    yield
    if _to_pass.get(request.path) == set() and ranks.comparisons == before:
        pytest.fail(
            f"{request.path.name} compared only with our own code. Call on_reference in a test "
            "that is not slow, or move the file to tests/unit/patches.",
            pytrace=False,
        )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Every test's ranks take the cards from the first on, so real ones cannot be shared."""
    return 0 if ranks.has_npu() else 2


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["references"] = list(ranks.references_used)
        session.config.workeroutput["for_other_releases"] = list(_for_other_releases)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    output = getattr(node, "workeroutput", {})  # A worker that crashed has none.
    ranks.references_used.update(output.get("references", ()))
    _for_other_releases.update(output.get("for_other_releases", ()))


def pytest_terminal_summary(terminalreporter):
    device = "Ascend NPUs" if ranks.has_npu() else "the emulator (not hardware)"
    terminalreporter.write_line(f"npu device: {device}")
    terminalreporter.write_line(f"megatron-core: {installed_version()}")
    if _for_other_releases:
        terminalreporter.write_line(f"tests for other releases only: {len(_for_other_releases)}")
    if ranks.references_used:
        counts = Counter({ranks.ON_CPU: 0, cuda.LIVE: 0, cuda.RECORDED: 0})
        counts.update(reference for reference, _ in ranks.references_used)
        terminalreporter.write_line("tests by reference:")
        for reference, count in counts.items():
            terminalreporter.write_line(f"{count:6} {reference}")
