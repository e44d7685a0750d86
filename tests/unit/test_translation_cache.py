import os
import subprocess
import sys

import pytest

from npu_adapter.translation import cache
from npu_adapter.translation.loading import translated_code

SOURCE = b"device = 'cuda'\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NPU_ADAPTER_CACHE", str(tmp_path / "cache"))
    cache._folder.cache_clear()
    yield tmp_path / "cache" / "bytecode"
    cache._folder.cache_clear()


def device(source=SOURCE):
    scope = {}
    exec(translated_code(source, "/src/module.py", "module"), scope)
    return scope["device"]


def stored(value):
    """Return what the cache gives, when a rebuild would give `value`."""
    return eval(cache.cached_code("/src/x.py", b"same", lambda: compile(repr(value), "x", "eval")))


def test_a_warm_entry_is_not_rebuilt(folder):
    assert (stored("first"), stored("second")) == ("first", "first")


def test_a_changed_source_of_the_same_size_replaces_its_entry(folder):
    assert device(b"device = 'cuda:0'") == "npu:0"
    assert device(b"device = 'cuda:1'") == "npu:1"
    assert len(list(folder.iterdir())) == 1


def test_another_translator_or_python_does_not_share_entries(folder, monkeypatch):
    stored("old")
    monkeypatch.setattr(cache, "_translator", lambda: b"another")
    assert stored("new") == "new"


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-5], lambda b: b.replace(b"npu", b"gpu")]
)
def test_a_corrupt_entry_is_rebuilt(folder, damage):
    device()
    (entry,) = folder.iterdir()
    entry.write_bytes(damaged := damage(entry.read_bytes()))
    assert device() == "npu"
    assert entry.read_bytes() != damaged


def test_no_usable_folder(folder):
    folder.parent.touch()
    assert device() == "npu"


def test_a_read_only_disk_serves_what_it_has_and_takes_nothing(folder, monkeypatch):
    stored("kept")

    def read_only(*args):
        raise OSError(30, "Read-only file system")

    # File modes would not stop root.
    monkeypatch.setattr(os, "open", read_only)
    assert (stored("new"), device()) == ("kept", "npu")
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize("exposed", [".", ".."])
@pytest.mark.parametrize("mode", [0o777, 0o770])
def test_a_folder_that_others_can_write_is_never_loaded_from(folder, exposed, mode, caplog):
    stored("planted")
    (folder / exposed).chmod(mode)
    cache._folder.cache_clear()
    assert stored("honest") == "honest"
    assert "another user can write" in caplog.text


def test_sixteen_processes_at_once(folder):
    program = (
        "from npu_adapter.translation.loading import translated_code\n"
        "input()\n"
        "for i in range(40):\n"
        "    exec(translated_code(b'd = \"cuda:%d\"' % i, f'/src/{i}.py', 'm'))\n"
        "    assert d == f'npu:{i}'\n"
    )
    env = {**os.environ, "NPU_ADAPTER": "0"}
    command = [sys.executable, "-c", program]
    processes = [subprocess.Popen(command, env=env, stdin=subprocess.PIPE) for _ in range(16)]
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.close()
    assert [process.wait(120) for process in processes] == [0] * 16
    assert len(list(folder.iterdir())) == 40
