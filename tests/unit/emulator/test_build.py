"""The build cache, with a module of a few lines in place of the emulator's C++."""

import multiprocessing
import os
import shlex

import pytest

from npu_adapter.emulator import build

SOURCE = """
#include <Python.h>
#include "answer.h"
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny"};
PyMODINIT_FUNC PyInit_tiny() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", ANSWER);
  return module;
}
"""


class Project:
    def __init__(self, folder):
        self.sources, self.log = folder / "csrc", folder / "compilations"
        self.cache = folder / "a cache" / "emulator"
        self.sources.mkdir()
        (self.sources / "module.cpp").write_text(SOURCE)
        self.set_answer(1)
        self.log.touch()

    def set_answer(self, value):
        (self.sources / "answer.h").write_text(f"#define ANSWER {value}\n")

    def load(self, torch="2.13"):
        return build.load(build.Extension("tiny", self.sources, ["-O0"], torch)).answer

    def load_in_processes(self, count=1):
        """A library is loaded once per process, so each look at the cache takes a new one."""
        context = multiprocessing.get_context("fork")
        start = context.Barrier(count)

        def run():
            start.wait(30)
            os._exit(100 + self.load())

        processes = [context.Process(target=run) for _ in range(count)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(60)
        return [process.exitcode - 100 for process in processes]

    @property
    def compilations(self):
        return len(self.log.read_text().splitlines())


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = Project(tmp_path)
    counting = f'echo >> {shlex.quote(str(project.log))}; exec c++ "$@"'
    monkeypatch.setenv("CXX", shlex.join(["sh", "-c", counting, "c++"]))
    monkeypatch.setenv("NPU_ADAPTER_CACHE", str(project.cache.parent))
    return project


def test_sixteen_processes_compile_once(project):
    assert project.load_in_processes(16) == [1] * 16
    assert project.compilations == 1
    assert sorted(path.suffix for path in project.cache.iterdir()) == [".lock", ".so"]


def test_a_damaged_entry_is_rebuilt(project):
    project.load_in_processes()
    [library] = project.cache.glob("*.so")
    intact = library.read_bytes()
    for count, damaged in enumerate([b"", intact[:5000], intact[:99] + b"?" + intact[100:]], 2):
        library.write_bytes(damaged)
        assert project.load_in_processes() == [1] and project.compilations == count


def test_changed_source_or_torch_is_compiled_again(project, capsys):
    assert project.load() == 1
    project.set_answer(2)
    assert (project.load(), project.load(), project.compilations) == (2, 2, 2)
    assert (project.load(torch="2.10"), project.compilations) == (2, 3)
    assert capsys.readouterr().err.count("compiling the emulator") == 3


def test_read_only_cache_and_sources(project, monkeypatch):
    project.load_in_processes()
    sources, entries = sorted(project.sources.iterdir()), sorted(project.cache.iterdir())
    # File modes do not bind root.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK and os.path.exists(path))
    project.cache.chmod(0o500)
    assert project.load_in_processes() == [1] and project.compilations == 1
    project.set_answer(2)
    project.sources.chmod(0o500)
    assert project.load_in_processes() == [2]
    assert (sources, entries) == (
        sorted(project.sources.iterdir()),
        sorted(project.cache.iterdir()),
    )


@pytest.mark.parametrize("exposed", [".", ".."])
def test_a_folder_that_others_can_write_is_not_used(project, exposed):
    project.load_in_processes()
    [library] = project.cache.glob("*.so")
    project.set_answer(66)
    project.load_in_processes()
    [planted] = set(project.cache.glob("*.so")) - {library}
    planted.replace(library)
    project.set_answer(1)
    assert project.load_in_processes() == [66]
    (project.cache / exposed).chmod(0o777)
    assert project.load_in_processes() == [1]


def test_failures_say_what_to_do(project, monkeypatch):
    project.set_answer("not_declared")
    with pytest.raises(build.BuildError, match=r"(?s)C\+\+20 compiler.*not_declared"):
        project.load()
    assert [path.suffix for path in project.cache.iterdir()] == [".lock"]
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(build.BuildError, match=r"'no-such-compiler' was not found. Install"):
        project.load()
