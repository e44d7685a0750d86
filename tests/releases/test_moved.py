"""The table of moved symbols, and the targets that name them."""

import importlib.util
import re
from pathlib import Path

import pytest

from npu_adapter import Patch, Target
from npu_adapter.patching.moved import MOVED
from npu_adapter.patching.patch import Hook
from npu_adapter.patching.wrap import constant
from tests.support.releases import installed_version, release_of

OLD = "megatron.core.tensor_parallel.random:f"
NEW = "megatron.core.activation_policy.recompute.checkpointing:f"


def targets(*listed, **bounds):
    return [(t.path, t.since, t.until) for t in Patch("p", "why", listed, **bounds).all_targets]


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ({}, [(OLD, None, "0.20"), (NEW, "0.21", None)]),
        ({"since": "0.17"}, [(OLD, "0.17", "0.20"), (NEW, "0.21", None)]),
        ({"until": "0.19"}, [(OLD, None, "0.19")]),
        ({"since": "0.21", "until": "0.21"}, [(NEW, "0.21", "0.21")]),
    ],
)
def test_a_target_follows_its_symbol_within_its_own_releases_or_its_patchs(bounds, expected):
    assert targets(Target("<recomputation>:f", constant(1), **bounds)) == expected
    assert targets(Target("<recomputation>:f", constant(1)), **bounds) == expected


def test_a_real_path_is_never_moved():
    assert targets(Target(OLD, constant(1))) == [(OLD, None, None)]


def test_patches_hold_the_very_same_hooks():
    hook = Hook("<recomputation>:f", constant(1))
    assert Patch("a", "why", [hook]).all_targets == Patch("b", "why", [hook]).all_targets


def test_a_target_that_could_never_apply_is_refused():
    with pytest.raises(ValueError, match="names nothing"):
        targets(Target("<recompute>:f", constant(1)))
    with pytest.raises(ValueError, match="none of the target's releases"):
        targets(Target("<GatedDeltaNet>.forward", constant(1), until="0.15"))


@pytest.mark.parametrize(("written", "names"), [("()", []), ("(self, x, ...)", ["self", "x", ...])])
def test_a_path_may_end_with_the_parameters(written, names):
    target = Target(OLD + written, constant(1))
    assert (target.path, target.parameters) == (OLD, names)


@pytest.mark.feature("Moved symbols are where the adapter looks for them")
def test_each_symbol_is_at_its_place_in_this_release():
    root = Path(next(iter(importlib.util.find_spec("megatron").submodule_search_locations)))
    release = release_of(installed_version())
    checked = 0
    for places in MOVED.values():
        reached = [path for since, path in places.items() if release_of(since) <= release]
        module, _, attribute = reached[-1].partition(":") if reached else ("", "", "")
        parts = module.split(".")[1:]
        # Older wheels hold megatron.core alone.
        if reached and (root / parts[0]).is_dir():
            source = root.joinpath(*parts).with_suffix(".py").read_text(encoding="utf-8")
            for name in filter(None, attribute.split(".")):
                assert re.search(rf"(class|def) {name}\b", source), reached[-1]
            checked += 1
    assert checked > 10
