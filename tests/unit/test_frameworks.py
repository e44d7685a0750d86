"""Patches that integrate a framework, on a miniature one written to disk."""

import importlib
import importlib.util
import sys
from importlib import metadata

import pytest

from npu_adapter import DriftError, Patch, SettingsError, Target, log
from npu_adapter.patching import import_hook
from npu_adapter.patching.patch import Framework, StandIn
from npu_adapter.patching.registry import Registry
from npu_adapter.patching.wrap import constant
from npu_adapter.settings import Settings
from npu_adapter.translation.stand_ins import module

CLIENT = '''
"""A docstring."""
from __future__ import annotations
import importlib.util, absent_engine.parts, os
import absent_engine.parts as parts
from importlib.metadata import version as installed
from absent_engine.parts import ANSWER as answer

def ask(name):
    return importlib.util.find_spec(name) is not None

def load(name):
    return importlib.import_module(name)

def version(name):
    return installed(distribution_name=name)

def missing():
    from absent_engine.parts import QUESTION

DEVICE = "cuda"
'''


def absent_engine():
    parts = module("absent_engine.parts", ANSWER=42)
    return module("absent_engine", __version__="2.5", parts=parts)


def integration(*targets, **options):
    return Patch(
        "mini",
        "why",
        [Target(path, constant("patched")) for path in targets],
        framework=Framework("mini.big", "mini-framework", oldest="1.2", newest="1.10"),
        stand_ins=[StandIn("absent_engine", f"{__name__}:absent_engine", seen_by=["mini.big"])],
        **options,
    )


@pytest.fixture
def start(tmp_path, monkeypatch):
    (tmp_path / "mini").mkdir()
    (tmp_path / "mini/__init__.py").write_text("EARLY = 'stock'")
    (tmp_path / "mini/big.py").write_text(CLIENT)
    (tmp_path / "mini/other.py").write_text("import absent_engine")
    record = tmp_path / "mini_framework-0.dist-info/METADATA"
    record.parent.mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(log, "_warned", set())

    def start(*patches, version="1.9.3", **settings):
        record.write_text(f"Name: mini-framework\nVersion: {version}\n")
        registry = Registry(patches, Settings(**settings), idle=None)
        registry.start()
        import_hook.install(registry)
        return registry

    yield start
    for name in [name for name in sys.modules if name.startswith(("mini", "absent_engine"))]:
        del sys.modules[name]


def test_a_stand_in_is_seen_by_its_clients_alone(start):
    start(integration())
    big = importlib.import_module("mini.big")
    assert big.absent_engine.parts is big.parts is big.load("absent_engine.parts")
    assert (big.answer, big.version("Absent-Engine"), big.DEVICE) == (42, "2.5", "cuda")
    assert big.ask("absent_engine") and big.ask("os") and not big.ask("absent_engine.more")
    assert big.load("os") is big.os and big.version("pytest") == pytest.__version__

    assert not [name for name in sys.modules if name.startswith("absent_engine")]
    assert importlib.util.find_spec("absent_engine") is None
    with pytest.raises(metadata.PackageNotFoundError):
        metadata.version("absent_engine")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("mini.other")


def test_what_a_stand_in_lacks_raises_as_python_would(start):
    start(integration())
    big = importlib.import_module("mini.big")
    with pytest.raises(ImportError, match=r"parts\.QUESTION is not supported on an NPU"):
        big.missing()
    with pytest.raises(ModuleNotFoundError, match="not supported on an NPU"):
        big.load("absent_engine.more")
    assert not hasattr(big.parts, "QUESTION")


def test_the_real_package_wins_once_it_is_installed(start, tmp_path):
    start(integration())
    assert importlib.import_module("mini.big").answer == 42
    (tmp_path / "absent_engine").mkdir()
    (tmp_path / "absent_engine/parts.py").write_text("ANSWER = 'real'")
    importlib.invalidate_caches()
    assert importlib.reload(sys.modules["mini.big"]).answer == "real"


def test_the_patch_waits_for_its_framework(start):
    registry = start(integration("mini:EARLY", translates=["mini.big"]))
    assert importlib.import_module("mini").EARLY == "stock"
    assert registry.status()[0].reason == "waiting for the import of mini-framework"
    assert importlib.import_module("mini.big").DEVICE == "npu"
    assert (sys.modules["mini"].EARLY, registry.status()[0].state) == ("patched", "applied")
    with pytest.raises(SettingsError, match="cannot be switched"):
        registry.undo("mini")


def test_what_it_needs_matters_only_to_users_of_the_framework(start):
    base = Patch("base", "why", [Target("mini:EARLY", constant(1))])
    start(base, integration(needs=["base"]), disable=frozenset({"base"}))
    with pytest.raises(SettingsError, match=r"needs the patch base.*NPU_ADAPTER_DISABLE=base"):
        importlib.import_module("mini.big")


def test_a_patch_that_declines_leaves_the_source_alone(start):
    registry = start(integration(decline=lambda: "not today"))
    with pytest.raises(ModuleNotFoundError, match="absent_engine"):
        importlib.import_module("mini.big")
    assert registry.status()[0].reason == "not today"


@pytest.mark.parametrize(
    ("target", "version", "message"),
    [
        ("mini:EARLY", "1.1.9", r"mini-framework 1\.1\.9 is too old.* 1\.2 to 1\.10"),
        ("mini.gone:name", "1.2", "its module does not exist"),
        ("mini.big:gone", "1.10.1", r"does not exist \(the patch supports mini-framework 1\.2"),
    ],
)
def test_drift_is_loud(start, target, version, message):
    start(integration(target), version=version)
    with pytest.raises(DriftError, match=message):
        importlib.import_module("mini.big")


def test_a_newer_release_runs_with_a_warning(start):
    start(integration(), version="1.11.0.dev0")
    assert importlib.import_module("mini.big").answer == 42
    assert [warning for warning in log._warned if "1.11.0.dev0 is newer" in warning]
