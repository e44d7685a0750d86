"""The rules of docs/architecture.md that a reader of one file cannot see."""

import ast
import functools
import graphlib
import itertools
import pkgutil
import re
import subprocess
import sys
from collections import defaultdict

import pytest

from npu_adapter.patching.catalogue import built_in_patches, patch_modules
from npu_adapter.patching.patch import Hook
from npu_adapter.patching.releases import NEWEST, OLDEST
from tests.support.ranks import ROOT, clean_env, on_npu

PACKAGE = ROOT / "npu_adapter"
LOGIC_PATH = re.compile(r"npu_adapter(\.\w+)+:[\w.]+")

# What each package may use besides itself and the loose modules at the root.
MAY_IMPORT = {
    "translation": set(),
    "ops": set(),
    "emulator": set(),
    "checkpoint": set(),
    "patching": {"translation", "emulator"},
    "forwarding": {"patching", "translation"},
    "parallel": {"ops", "forwarding", "patching"},
    "mcore": {"ops", "parallel", "checkpoint", "forwarding", "translation", "patching"},
    "patches": {"mcore", "ops", "parallel", "checkpoint", "forwarding", "translation", "patching"},
    "scanning": {"translation", "patching", "mcore"},
    "launch": {"patching", "translation", "emulator", "ops"},
    "doctor": {"launch", "patching"},
    "planning": {"launch", "patching", "emulator", "ops"},
    "acceptance": {"doctor", "launch", "patching", "emulator", "ops", "parallel", "forwarding"},
    # It shares the step audit's map of what an optimizer steps.
    "comparing": {"patches", "mcore", "patching"},
    "converting": {"launch", "patching", "emulator"},
    "cli": {
        "converting",
        "acceptance",
        "comparing",
        "doctor",
        "launch",
        "patching",
        "planning",
        "scanning",
    },
}
# Modules that stay in mcore/ although only one patch names them.
OF_ONE_PATCH = {
    "mcore.saving.async_calls": "programs import it by this path, which the manual shows",
    "mcore.te.linear": "it belongs with TE's other layers, and patches meet it through the spec",
}
WITHOUT_MEGATRON = ["ops", "parallel", "emulator", "patching", "translation", "forwarding"]


@functools.cache
def nodes(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def imports(path):
    """What it imports, and the logic that it names by a string."""
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(["npu_adapter", *place_of(path)[: -node.level]])
            module = ".".join(filter(None, [package * bool(node.level), node.module]))
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and LOGIC_PATH.fullmatch(str(node.value)):
            yield node.value.replace(":", ".")


def place_of(path):
    return path.relative_to(PACKAGE if path.is_relative_to(PACKAGE) else ROOT).with_suffix("").parts


def files_of(package):
    files = list(((ROOT if package == "patches" else PACKAGE) / package).rglob("*.py"))
    assert files
    return files


def imports_of(package):
    return [(".".join(place_of(f)), name) for f in files_of(package) for name in imports(f)]


def uses_of(files):
    """Each file's place, with each of our names that it uses, in parts."""
    found = [(place_of(path), name.split(".")) for path in files for name in imports(path)]
    return [(place, tuple(name[1:])) for place, name in found if name[0] == "npu_adapter"]


def test_the_layers_hold_every_package_and_no_cycle():
    assert set(MAY_IMPORT) == {p.parent.name for p in PACKAGE.glob("*/__init__.py")} | {"patches"}
    graphlib.TopologicalSorter(MAY_IMPORT).prepare()


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_point_one_way(package):
    forbidden = {(other,) for other in MAY_IMPORT.keys() - MAY_IMPORT[package] - {package}}
    assert not [use for use in uses_of(files_of(package)) if use[1][:1] in forbidden]


def test_the_loose_modules_import_no_package():
    uses = uses_of(PACKAGE.glob("[a-z]*.py"))
    assert uses and not [(place, name) for place, name in uses if name[0] in MAY_IMPORT]


def test_a_patch_uses_the_code_of_another_only_if_it_needs_that_patch():
    needs = {patch.name: patch.needs for patch in built_in_patches()}
    uses = [(place, name) for place, name in uses_of(files_of("patches")) if name[:1] == place[:1]]
    assert uses
    assert not [use for use in uses if use[1][2] not in (use[0][2], *needs[use[0][2]])]


def test_each_module_of_mcore_serves_several_patches():
    modules = {place_of(path): path for path in files_of("mcore") if path.stem != "__init__"}

    def reached_from(files):
        return {name[:n] for _, name in uses_of(files) for n in range(len(name) + 1)} & {*modules}

    reaches = {module: reached_from([path]) for module, path in modules.items()}
    users = defaultdict(set)
    for path in files_of("patches"):
        found = reached_from([path])
        while more := {other for module in found for other in reaches[module]} - found:
            found |= more
        for module in found:
            users[module].add(place_of(path)[:3])
    assert {".".join(module) for module in modules if len(users[module]) < 2} == {*OF_ONE_PATCH}


def test_the_planner_reaches_the_emulator_through_its_entry():
    used = {name[1:] for _, name in uses_of(files_of("planning")) if name[0] == "emulator"}
    inner = {("shapes", path.stem) for path in files_of("emulator/shapes")}
    assert {name[:1] for name in used} - {()} == {("shapes",), ("chips",)}
    assert not inner & {name[:2] for name in used}


def test_one_module_starts_the_tools_processes():
    starts = re.compile(r"\bsubprocess\.|\bos\.(fork|killpg|posix_spawn|system)\(")
    tools = (
        "cli",
        "converting",
        "launch",
        "doctor",
        "planning",
        "acceptance",
        "scanning",
        "comparing",
    )
    found = [path for tool in tools for path in files_of(tool) if starts.search(path.read_text())]
    # What a fork does to the device is the subject of one probe.
    assert found == [PACKAGE / "launch/process.py", PACKAGE / "acceptance/probes.py"]


@pytest.mark.parametrize("package", WITHOUT_MEGATRON)
def test_the_lower_layers_never_import_megatron(package):
    assert not [(file, name) for file, name in imports_of(package) if name.startswith("megatron")]


def test_the_root_holds_few_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 10


def patch_files():
    return sorted([*ROOT.glob("patches/*/[a-z]*.py"), *ROOT.glob("patches/*/*/__init__.py")])


def test_a_table_holds_little_logic_and_builds_no_path_to_it():
    for path in patch_files():
        functions = [node for node in nodes(path) if isinstance(node, ast.FunctionDef)]
        assert sum(f.end_lineno - f.lineno for f in functions) <= 60, f"make {path} a folder"
        texts = [ast.unparse(node) for node in nodes(path) if isinstance(node, ast.JoinedStr)]
        assert not [text for text in texts if "npu_adapter." in text], path


def test_the_tables_import_neither_torch_nor_megatron():
    code = (
        f"import sys, {built_in_patches.__module__} as c; c.built_in_patches(); print(*sys.modules)"
    )
    loaded = subprocess.check_output(
        [sys.executable, "-c", code], env=clean_env(NPU_ADAPTER="0"), text=True, timeout=60
    ).split()
    assert "npu_adapter.patches.fixes.unset_lr" in loaded and not {"torch", "megatron"} & {*loaded}


def test_each_fix_and_nothing_else_declares_its_fault():
    fixes = {name for name, module in patch_modules().items() if ".fixes." in module}
    declared = {patch.name: patch.fix for patch in built_in_patches() if patch.fix}
    assert set(declared) == fixes
    references = [reference for fix in declared.values() for reference in fix.upstream]
    assert all(re.fullmatch(r"#\d+|[0-9a-f]{10}", reference) for reference in references)


def logic_paths():
    files = [*patch_files(), PACKAGE / "mcore/options/targets.py"]
    texts = [n.value for path in files for n in nodes(path) if isinstance(n, ast.Constant)]
    for path in patch_files():
        package = ".".join(["npu_adapter", *path.relative_to(ROOT).with_suffix("").parts])
        package = package.removesuffix(".__init__")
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
