"""The registry and the import hook, on a miniature Megatron written to disk."""

import importlib
import inspect
import sys

import pytest

from npu_adapter import (
    AdapterError,
    ConflictError,
    DriftError,
    Patch,
    SettingsError,
    Target,
    UnsupportedError,
    log,
)
from npu_adapter.patching import import_hook
from npu_adapter.patching.registry import Registry
from npu_adapter.settings import Settings

SHAPES = """
def area(width, height):
    return width * height

class Base:
    def inherited(self):
        return 1

class Shape(Base):
    @staticmethod
    def static():
        return 1

    @classmethod
    def named(cls):
        return len(cls.__name__)
"""
AREA = "megatron.core.shapes:area"


def times(factor):
    return lambda original: lambda *args: original(*args) * factor


def plus(amount):
    return lambda original: lambda *args: original(*args) + amount


def patch(name, *paths, **options):
    return Patch(name, "why", [Target(path, plus(10), **options) for path in paths])


def state(registry, name):
    return next(record for record in registry.status() if record.name == name)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Return a function that starts a registry over a fresh miniature Megatron."""
    core = tmp_path / "megatron" / "core"
    core.mkdir(parents=True)
    (core.parent / "__init__.py").touch()
    (core / "__init__.py").touch()
    (core / "shapes.py").write_text(SHAPES)
    (core / "user.py").write_text("from .shapes import Shape, area\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(log, "_warned", set())

    def forget():
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.split(".")[0] == "megatron"}

    def start(*patches, minor=16, **settings):
        (core / "package_info.py").write_text(f"MAJOR = 0\nMINOR = {minor}\nPATCH = 2\n")
        registry = Registry(patches, Settings(**settings), idle=None)
        registry.start()
        import_hook.install(registry)
        return registry

    before = forget()
    yield start
    forget()
    sys.modules.update(before)


def load(name="shapes"):
    return importlib.import_module(f"megatron.core.{name}")


def test_a_patch_is_in_place_before_anyone_imports_its_name(start):
    registry = start(patch("p", AREA, parameters=["width", "height"]))
    assert state(registry, "p").state == "pending"
    assert "megatron.core.shapes" in state(registry, "p").reason
    assert load("user").area(2, 3) == 16
    assert state(registry, "p").state == "applied"
    assert registry.original(AREA)(2, 3) == 6


@pytest.mark.parametrize("name", ["static", "named", "inherited"])
def test_undo_and_apply_are_exact(start, name):
    registry = start(patch("p", f"megatron.core.shapes:Shape.{name}"))
    shape = load().Shape
    patched, result = vars(shape)[name], getattr(shape(), name)()
    registry.undo("p")
    assert state(registry, "p").state == "disabled"
    assert getattr(shape(), name)() == result - 10
    assert (name in vars(shape)) == (name != "inherited")
    assert type(inspect.getattr_static(shape, name)) is type(patched)
    registry.apply("P")
    registry.apply("p")
    assert vars(shape)[name] is patched


def test_undo_does_not_discard_what_others_put_on_top(start):
    registry = start(patch("p", AREA))
    load().area = theirs = plus(1)(load().area)
    with pytest.raises(ConflictError, match="other code has replaced"):
        registry.undo("p")
    assert load().area is theirs


def test_a_reloaded_module_is_patched_once(start):
    start(patch("p", AREA))
    assert importlib.reload(load()).area(2, 3) == 16


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        (Target("megatron.core.user:gone", plus(1)), "it does not exist"),
        (Target("megatron.core.user:Gone.method", plus(1)), "Gone does not exist"),
        (
            Target("megatron.core.user:Shape.named", plus(1), parameters=["self"]),
            "takes (cls) where (self)",
        ),
        (Target("megatron.core.user:area", lambda original: 1 / 0), "ZeroDivisionError"),
    ],
)
def test_drift_is_loud_and_takes_the_whole_patch_back(start, tmp_path, target, problem):
    registry = start(Patch("p", "why", [Target(AREA, plus(10)), target]))
    shapes = load()
    with pytest.raises(DriftError) as raised:
        load("user")
    for part in (problem, target.path, "0.16.2", str(tmp_path), "NPU_ADAPTER_DISABLE=p"):
        assert part in str(raised.value)
    assert shapes.area(2, 3) == 6
    assert state(registry, "p").state == "skipped"
    with pytest.raises(DriftError):  # Even if a broad except swallowed the first.
        load("package_info")


def test_a_module_that_moved_is_noticed_although_nothing_imports_it(start):
    start(patch("p", "megatron.core.moved:area"))
    with pytest.raises(DriftError, match="its module does not exist"):
        load()


def test_targets_follow_the_release_of_the_imported_copy(start):
    registry = start(
        patch("old", "megatron.core.moved:area", until="0.13"),
        patch("new", AREA, since="0.14"),
        patch("absent", "megatron.training.x:y"),
        minor=14,
    )
    assert load().area(2, 3) == 16
    assert [record.state for record in registry.status()] == ["skipped", "applied", "skipped"]
    assert "0.14.2" in state(registry, "old").reason


def test_an_older_release_is_refused(start):
    start(minor=11)
    with pytest.raises(UnsupportedError, match=r"0\.11\.2.*too old.*0\.12 to 0\.21"):
        load()


def test_a_newer_release_gets_one_warning_and_runs(start, caplog):
    start(patch("p", AREA), minor=99)
    assert load("user").area(2, 3) == 16
    assert caplog.text.count("is newer than") == 1


def test_two_claims_on_one_target_conflict_by_name(start):
    with pytest.raises(ConflictError, match="first and second both claim"):
        start(patch("first", AREA), patch("second", AREA, shared=True))


def test_claims_through_an_alias_conflict_too(start):
    start(
        patch("first", "megatron.core.shapes:Shape.static"),
        patch("second", "megatron.core.user:Shape.static"),
    )
    with pytest.raises(ConflictError, match="first and second both claim"):
        load("user")


def test_shared_targets_stack_and_come_apart_in_any_order(start):
    double = Target(AREA, lambda original: lambda *args: 2 * original(*args), shared=True)
    registry = start(patch("add", AREA, shared=True), Patch("double", "why", [double]))
    assert load().area(2, 3) == 32
    registry.undo("add")
    assert load().area(2, 3) == 12


def test_a_patch_may_decline(start):
    registry = start(Patch("p", "why", [Target(AREA, plus(10))], decline=lambda: "not today"))
    assert load().area(2, 3) == 6
    assert (state(registry, "p").state, state(registry, "p").reason) == ("skipped", "not today")


def chain(**options):
    """top needs middle, which needs base. They come in the order that is hardest to follow."""
    shape = "megatron.core.shapes:Shape"
    return (
        Patch("top", "why", [Target(f"{shape}.static", plus(1))], needs=["middle"]),
        Patch("middle", "why", [Target(f"{shape}.named", plus(1))], needs=["base"]),
        Patch("base", "why", [Target(AREA, plus(10))], **options),
    )


def results():
    return load().Shape.static(), load().Shape.named(), load().area(2, 3)


def test_a_switch_turns_off_those_that_need_the_patch(start):
    registry = start(*chain(), disable=frozenset({"base"}))
    registry.register(Patch("late", "why", [Target(AREA, plus(1))], needs=["top"]))
    assert results() == (1, 5, 6)
    for name in "middle", "top", "late":
        record = state(registry, name)
        assert record.state == "disabled" and "NPU_ADAPTER_DISABLE=base" in record.reason
    with pytest.raises(SettingsError, match="top needs the patch middle, which is off"):
        registry.apply("top")


def test_those_that_need_a_patch_follow_undo_and_apply_unless_undone_themselves(start):
    registry = start(*chain())
    assert results() == (2, 6, 16)
    registry.undo("base")
    assert results() == (1, 5, 6)
    registry.apply("base")
    assert results() == (2, 6, 16)
    registry.undo("base")
    registry.undo("top")
    registry.apply("base")
    assert results() == (1, 6, 16)


@pytest.mark.parametrize(("gives_way", "expected"), [(False, (1, 5, 6)), (True, (2, 6, 6))])
def test_a_patch_that_declines_takes_them_along_unless_another_does_its_job(
    start, gives_way, expected
):
    registry = start(*chain(decline=lambda: "not today", gives_way=gives_way))
    assert results() == expected
    assert ("not today" in state(registry, "top").reason) != gives_way


def test_a_users_patch(start):
    registry = start(patch("p", AREA), disable=frozenset({"user_off"}))
    registry.register(patch("mine", "megatron.core.shapes:Shape.static"))
    registry.register(patch("user_off", "megatron.core.shapes:Shape.named"))
    assert (load().Shape.static(), load().Shape.named()) == (11, 5)
    with pytest.raises(ConflictError, match="again and p both claim"):
        registry.register(patch("again", AREA))
    with pytest.raises(ConflictError, match="another name"):
        registry.register(patch("p", "megatron.core.shapes:Base.inherited"))
    assert [record.name for record in registry.status()] == ["p", "mine", "user_off"]


def test_unknown_names_and_paths(start):
    registry = start(patch("norm", AREA))
    with pytest.raises(SettingsError, match="Did you mean norm"):
        registry.undo("nrom")
    with pytest.raises(AdapterError, match="has no original"):
        registry.original("megatron.core.shapes:gone")
    with pytest.raises(ValueError, match=r"package\.module:Class\.name"):
        registry.original("megatron.core.shapes.area")


def stacked(name, wrap, **options):
    return Patch(name, "why", [Target(AREA, wrap, shared=True)], **options)


def test_stacked_patches_keep_their_declared_order_through_undo_and_apply(start):
    registry = start(stacked("a_outer", times(2), after=["z_inner"]), stacked("z_inner", plus(1)))
    assert load().area(2, 3) == 14
    registry.undo("z_inner")
    assert load().area(2, 3) == 12
    registry.apply("z_inner")
    assert load().area(2, 3) == 14


def test_a_patch_that_is_registered_later_stays_outermost(start):
    registry = start(stacked("z", plus(1)))
    registry.register(stacked("a", times(2)))
    load()
    registry.undo("z")
    registry.apply("z")
    assert load().area(2, 3) == 14


def test_an_order_that_cannot_be_kept_is_refused(start):
    with pytest.raises(ConflictError, match="a, b each ask to wrap"):
        start(stacked("a", plus(1), after=["b"]), stacked("b", plus(1), after=["a"]))
    with pytest.raises(SettingsError, match="'absent' is not a patch"):
        start(stacked("a", plus(1), after=["absent"]))


@pytest.mark.parametrize("on", [True, False])
def test_a_patch_that_is_on_silences_the_warning_that_it_makes_untrue(start, tmp_path, on):
    noisy = "import warnings; warnings.warn('Slow (no Apex).'); warnings.warn('Old.')"
    (tmp_path / "megatron/core/noisy.py").write_text(noisy)
    start(Patch("p", "why", [Target(AREA, plus(1))], default=on, silences=["Slow (no"]))
    with pytest.warns(UserWarning) as caught:
        load("noisy")
    assert [str(w.message) for w in caught] == ["Slow (no Apex).", "Old."][on:]
