"""The rules of docs/architecture.md that a reader of one file cannot see."""

import ast
import functools
import itertools
import pkgutil
import re
from collections import defaultdict

import pytest

from npu_adapter.patching.catalogue import built_in_patches
from npu_adapter.patching.patch import Hook
from npu_adapter.patching.releases import NEWEST, OLDEST
from tests.support.ranks import ROOT, on_npu

PACKAGE = ROOT / "npu_adapter"
LOGIC_PATH = re.compile(r"npu_adapter(\.\w+)+:[\w.]+")

# What each package may import besides itself and the loose modules at the root.
MAY_IMPORT = {
    "translation": set(),
    "ops": set(),
    "emulator": {"patching"},
    "patching": {"translation", "forwarding", "emulator"},
    "forwarding": {"patching", "translation"},
    "parallel": {"ops", "forwarding", "patching"},
    "checkpoint": {"parallel"},
    "mcore": {"ops", "parallel", "checkpoint", "forwarding", "translation", "patching"},
}
WITHOUT_MEGATRON = ["ops", "parallel", "emulator", "patching", "translation", "forwarding"]


@functools.cache
def nodes(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports_of(package):
    files = list((PACKAGE / package).rglob("*.py"))
    assert files
    return [(str(path.relative_to(ROOT)), name) for path in files for name in imports(path)]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")} | {"patches"}
    forbidden = {f"npu_adapter.{p}" for p in packages - MAY_IMPORT[package] - {package}}
    assert not [(f, n) for f, n in imports_of(package) if ".".join(n.split(".")[:2]) in forbidden]


@pytest.mark.parametrize("package", WITHOUT_MEGATRON)
def test_the_lower_layers_never_import_megatron(package):
    assert not [(file, name) for file, name in imports_of(package) if name.startswith("megatron")]


def test_the_root_holds_few_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 10


def patch_files():
    return sorted([*ROOT.glob("patches/*/[a-z]*.py"), *ROOT.glob("patches/*/*/__init__.py")])


def test_a_patch_holds_no_logic_and_builds_no_path_to_it():
    for path in patch_files():
        for node in nodes(path):
            if isinstance(node, ast.FunctionDef):
                inner = [child for statement in node.body for child in ast.walk(statement)]
                logic = (ast.Import, ast.ImportFrom, ast.FunctionDef)
                assert not any(isinstance(child, logic) for child in inner), (path.name, node.name)
            if isinstance(node, ast.JoinedStr):
                assert "npu_adapter." not in ast.unparse(node), path.name


def logic_paths():
    files = [*patch_files(), PACKAGE / "mcore/options/targets.py"]
    texts = [n.value for path in files for n in nodes(path) if isinstance(n, ast.Constant)]
    for path in patch_files():
        package = ".".join(["npu_adapter", *path.parent.relative_to(ROOT).parts])
        texts += [package + own for own in re.findall(r'f"\{__name__}(.*?)"', path.read_text())]
    return sorted({t for t in texts if isinstance(t, str) and re.match(r"npu_adapter\.\S*$", t)})


def resolve_all(paths):
    return [path for path in paths if pkgutil.resolve_name(path) is not None]


def test_every_path_to_logic_resolves():
    paths = logic_paths()
    assert len(paths) > 50 and all(map(LOGIC_PATH.fullmatch, paths))
    assert on_npu(resolve_all, paths, init=False) == [paths]


def test_patches_that_share_a_target_declare_their_order():
    patches = {patch.name: patch for patch in built_in_patches()}

    def wraps(outer, inner):
        direct = (*patches[outer].after, *patches[outer].needs)
        return inner in direct or any(wraps(name, inner) for name in direct)

    claims = defaultdict(set)
    for patch, minor in itertools.product(patches.values(), range(OLDEST[1], NEWEST[1] + 1)):
        for target in patch.all_targets:
            if not isinstance(target, Hook) and target.holds_for((0, minor)):
                claims[target.path, minor].add(patch.name)
    pairs = {pair for names in claims.values() for pair in itertools.combinations(sorted(names), 2)}
    assert ("attention", "context_parallel") in pairs
    assert not [(a, b) for a, b in pairs if not wraps(a, b) and not wraps(b, a)]
