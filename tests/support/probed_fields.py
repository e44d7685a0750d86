"""The fields of Megatron's configs and arguments that the adapter reads only where they exist.

After a rename, ``getattr(config, name, False)`` would turn a feature or a refusal off in silence.
To rewrite the record of the releases that have each, give every release's folder:

    python -m tests.support.probed_fields .envs/megatron-*/
"""

import ast
import json
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from npu_adapter.mcore.options.declarations import Flag
from npu_adapter.patching.catalogue import built_in_patches
from npu_adapter.patching.releases import format_release, read_megatron

ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tests/releases/probed_fields.json"

_FOLDERS = ["patches", *(f"npu_adapter/{p}" for p in ("mcore", "planning", "checkpoint"))]
# How the adapter and Megatron name a config or the parsed arguments.
_SETTINGS = re.compile(r"(.*[._])?(config|args|settings)|s|saved")
_DEFINES = re.compile(r"^class \w*Config\b|add_argument\(", re.MULTILINE)


def probed():
    """Each field with the places that ask for it. Those of the adapter's own flags are left out."""
    places = defaultdict(set)
    for path in (path for folder in _FOLDERS for path in ROOT.glob(f"{folder}/**/*.py")):
        for name in probed_in(path.read_text(encoding="utf-8")):
            places[name].add(str(path.relative_to(ROOT)))
    options = [(patch.name, option) for patch in built_in_patches() for option in patch.options]
    for patch, option in options:
        for name in _named_by(option):
            places[name].add(patch)
    ours = {option.name for _, option in options if isinstance(option, Flag)}
    return {name: sorted(places[name]) for name in sorted(set(places) - ours)}


def probed_in(source):
    """The names that are written out, or that a loop takes from a list that is."""
    if not re.search(r"(attr|given)\(", source):
        return
    module = ast.parse(source)
    for statement in module.body:
        nodes = list(ast.walk(statement))
        for call in (node for node in nodes if isinstance(node, ast.Call)):
            function = getattr(call.func, "id", None)
            is_probe = function in ("getattr", "hasattr")
            if is_probe and _SETTINGS.fullmatch(ast.unparse(call.args[0])):
                yield from _texts(call.args[1], [*nodes, *module.body])
            elif function in ("given", "not_given"):
                yield from _texts(call.args[0], [*nodes, *module.body])


def _texts(node, scope):
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    for element in getattr(node, "elts", None) or getattr(node, "keys", ()):
        yield from _texts(element, scope)
    for binding in scope if isinstance(node, ast.Name) else ():
        is_loop = isinstance(binding, ast.For | ast.comprehension)
        if is_loop and ast.unparse(binding.target) == node.id:
            yield from _texts(binding.iter, scope)
        elif isinstance(binding, ast.Assign) and ast.unparse(binding.targets[0]) == node.id:
            yield from _texts(binding.value, scope)


def _named_by(option):
    for attribute in ("field", "stays_off_with", "resets", "sets"):
        value = getattr(option, attribute, None)
        if isinstance(value, Mapping):
            yield from value
        elif value and ":" not in value:
            yield value


def fields_of(megatron):
    """What the source in a ``megatron`` folder declares or sets on its configs and arguments."""
    names = set()
    for path in [*megatron.glob("core/**/*.py"), *megatron.glob("training/**/*.py")]:
        source = path.read_text(encoding="utf-8")
        if not _DEFINES.search(source):
            continue
        # Not parsed, since later releases are written for a later Python than the default stack's.
        for body in re.findall(r"^class \w*Config\b.*?(?=^class |^def |\Z)", source, re.M | re.S):
            names.update(re.findall(r"^    (\w+): ", body, re.MULTILINE))
            names.update(re.findall(r"\bself\.(\w+) = ", body))
        for call in re.split(r"\badd_argument\(", source)[1:]:
            dest = re.search(r"\bdest=['\"](\w+)", call) or re.match(r"\s*['\"]--([\w-]+)", call)
            names.update([dest[1].replace("-", "_")] if dest else [])
        names.update(re.findall(r"\bargs\.(\w+) = ", source))
    return names


def recorded():
    return {name: releases.split() for name, releases in json.loads(RECORD.read_text()).items()}


if __name__ == "__main__":
    copies = sorted(read_megatron(Path(folder, "megatron/core")) for folder in sys.argv[1:])
    fields = {format_release(copy.release): fields_of(copy.core.parent) for copy in copies}
    having = {name: " ".join(r for r in fields if name in fields[r]) for name in probed()}
    RECORD.write_text(json.dumps({n: r for n, r in having.items() if r}, indent=1) + "\n")
