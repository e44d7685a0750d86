"""Rewrites one module's imports of absent packages into calls of `stand_ins`."""

from __future__ import annotations

import ast
import importlib.util
import sys
from collections.abc import Mapping

from npu_adapter.translation.exemptions import NVIDIA_PACKAGES
from npu_adapter.translation.packages import is_usable

_RUNTIME = "__npu_adapter_stand_ins__"
_LOOKUPS = frozenset({"import_module", "find_spec", "version", "__import__"})
# Only for code that imports their adaptor. Any other that looks for them wants their real parts.
_ADAPTORS = ("mindspeed", "mindspeed_llm", "megatron_adaptor")


def needed_by(source: bytes, offered: Mapping[str, str]) -> dict[str, str]:
    """Of the providers by package, those that this source may ask for and this host lacks."""

    def is_asked_for(package: str) -> bool:
        if package in _ADAPTORS:
            return b"megatron_adaptor" in source
        return package.encode() in source or b"importlib" in source

    return {
        package: provider
        for package, provider in sorted(offered.items())
        if is_asked_for(package) and is_absent(package)
    }


def is_absent(package: str) -> bool:
    if package in NVIDIA_PACKAGES:
        return not is_usable(package)
    # Not imported to find out: some of these adapt Megatron as they are imported.
    return sys.modules.get(package) is None and importlib.util.find_spec(package) is None


def bind_stand_ins(tree: ast.Module, providers: Mapping[str, str]) -> None:
    binder = _Binder(tree, providers)
    binder.visit(tree)
    if binder.changed:
        import_first(tree, "stand_ins", _RUNTIME)
        ast.fix_missing_locations(tree)


def import_first(tree: ast.Module, module: str, alias: str) -> None:
    position = 0 if ast.get_docstring(tree, clean=False) is None else 1
    while getattr(tree.body[position], "module", None) == "__future__":
        position += 1
    statement = ast.ImportFrom("npu_adapter.translation", [ast.alias(module, alias)], 0)
    tree.body.insert(position, ast.copy_location(statement, tree.body[position]))


class _Binder(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, providers: Mapping[str, str]) -> None:
        self.changed = False
        self._providers = providers
        self._lookups = _LOOKUPS | {
            alias.asname
            for node in ast.walk(tree)
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("importlib")
            for alias in node.names
            if alias.name in _LOOKUPS and alias.asname
        }

    def _call(self, function: str, *args: ast.expr) -> ast.Call:
        self.changed = True
        callee = ast.Attribute(ast.Name(_RUNTIME, ast.Load()), function, ast.Load())
        return ast.Call(callee, list(args), [])

    def _assign(self, name: str, function: str, *texts: str, at: ast.stmt) -> ast.stmt:
        call = self._call(function, *map(ast.Constant, texts))
        return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], call), at)

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        statements: list[ast.stmt] = []
        for alias in node.names:
            package = alias.name.partition(".")[0]
            if provider := self._providers.get(package):
                function = "import_module" if alias.asname else "import_package"
                bound = alias.asname or package
                statements.append(self._assign(bound, function, provider, alias.name, at=node))
            else:
                statements.append(ast.copy_location(ast.Import([alias]), node))
        return statements

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        name = node.module or ""
        provider = self._providers.get(name.partition(".")[0])
        if node.level or not provider or node.names[0].name == "*":
            return [node]
        return [
            self._assign(a.asname or a.name, "import_from", provider, name, a.name, at=node)
            for a in node.names
        ]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        callee = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        if callee in self._lookups and not self._names_another_package(node):
            table = ast.Dict(
                [ast.Constant(package) for package in self._providers],
                [ast.Constant(provider) for provider in self._providers.values()],
            )
            node.func = ast.copy_location(self._call("seeing", node.func, table), node.func)
        return node

    def _names_another_package(self, call: ast.Call) -> bool:
        if not call.args or not isinstance(call.args[0], ast.Constant):
            return False
        package = str(call.args[0].value).partition(".")[0]
        return package.replace("-", "_").lower() not in self._providers
