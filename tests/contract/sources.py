"""Finds what the product's source asks of torch_npu."""

import ast
from typing import NamedTuple

from tests.support.ranks import ROOT

_ROOTS = ("torch_npu.", "torch.npu.", "torch.ops.npu.")


class OperatorCall(NamedTuple):
    module: str
    line: int
    name: str
    positional: int
    keywords: list


def _modules():
    for folder in ("npu_adapter", "patches", "examples"):
        for path in sorted((ROOT / folder).rglob("*.py")):
            if ROOT / "npu_adapter/emulator" not in path.parents:
                name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
                yield name.removesuffix(".__init__"), list(ast.walk(ast.parse(path.read_text())))


def _dotted(node):
    """The name that an attribute chain spells, if it leads into torch_npu."""
    text = ast.unparse(node) if isinstance(node, ast.Attribute) else ""
    is_ours = text.startswith(_ROOTS) and all(part.isidentifier() for part in text.split("."))
    return text if is_ours else None


def names():
    """Each name with a place that uses it, except where that module asks `hasattr` first."""
    found = {}
    for module, nodes in _modules():
        calls = [node for node in nodes if isinstance(node, ast.Call)]
        optional = {ast.unparse(c.args[1]) for c in calls if ast.unparse(c.func) == "hasattr"}
        for node in nodes:
            if (name := _dotted(node)) and repr(node.attr) not in optional:
                found[name] = f"{module}:{node.lineno}"
            elif isinstance(node, ast.ImportFrom) and f"{node.module}.".startswith(_ROOTS):
                found.update({f"{node.module}.{alias.name}": module for alias in node.names})
    return found


def operator_calls():
    return [
        OperatorCall(
            module,
            node.lineno,
            node.func.attr,
            sum(not isinstance(argument, ast.Starred) for argument in node.args),
            [keyword.arg for keyword in node.keywords if keyword.arg],
        )
        for module, nodes in _modules()
        for node in nodes
        if isinstance(node, ast.Call) and _dotted(node.func) and node.func.attr.startswith("npu_")
    ]
