import importlib.util
from pathlib import Path

from npu_adapter.patching.releases import NEWEST, OLDEST, parse_release, read_megatron
from tests.support import ranks


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "megatron(since, until, training): holds only for these releases, and is deselected on "
        "others. With training=True the bounds are on the copy that has megatron.training",
    )
    config.addinivalue_line("markers", "feature(name): its row in the table that ci/matrix writes")


def megatron_under_test(training=False):
    if training and ranks.training_path():
        return read_megatron(ranks.training_path() / "megatron" / "core")
    spec = importlib.util.find_spec("megatron.core")
    return read_megatron(Path(spec.origin).parent)


def holds(*, since=None, until=None, training=False):
    release = min(megatron_under_test(training).release, NEWEST)
    first = parse_release(since) if since else OLDEST
    return first <= release <= (parse_release(until) if until else NEWEST)


def pytest_collection_modifyitems(config, items):
    kept, dropped = [], []
    for item in items:
        applies = all(holds(*mark.args, **mark.kwargs) for mark in item.iter_markers("megatron"))
        (kept if applies else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


def pytest_terminal_summary(terminalreporter):
    device = "Ascend NPUs" if ranks.has_npu() else "the emulator (not hardware)"
    terminalreporter.write_line(f"npu device: {device}")
    terminalreporter.write_line(f"megatron-core: {megatron_under_test().version}")
    if ranks.references_used:
        terminalreporter.write_line(f"references: {'; '.join(sorted(ranks.references_used))}")
