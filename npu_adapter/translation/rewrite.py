"""Rewrites a syntax tree from CUDA to the NPU. Line numbers stay as they are."""

from __future__ import annotations

import ast
from collections.abc import Collection
from typing import Literal

from npu_adapter.translation.exemptions import (
    DEVICE_PROBING_PACKAGES,
    NVIDIA_PACKAGES,
    TRITON_MODULES,
    UNDECLARED_PACKAGES,
)
from npu_adapter.translation.stand_in_imports import import_first
from npu_adapter.translation.strings import DeviceStrings

Rule = Literal["namespace", "is_cuda", "strings"]

# What translated code calls `translation.runtime`. Dunder names escape mangling and `import *`.
RUNTIME = "__npu_adapter__"

_CATCHES_IMPORT = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def translate(
    tree: ast.Module, leave: Collection[Rule] = (), any_name: bool = False, defers: bool = False
) -> None:
    """Rewrite `tree` in place, except for the rules in `leave`.

    With `defers`, a package that would initialise the device loads when one of its names is called.
    """
    rewriter = _Rewriter(tree, leave, defers)
    # First, while torch.cuda still has its name.
    if "strings" not in leave:
        DeviceStrings(tree, rewriter.runtime, rewriter.torch_names, any_name).visit(tree)
    rewriter.visit(tree)
    if rewriter.uses_runtime:
        import_first(tree, "runtime", RUNTIME)
    ast.fix_missing_locations(tree)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, leave: Collection[Rule], defers: bool) -> None:
        self.uses_runtime = False
        self._deferred = DEVICE_PROBING_PACKAGES if defers else frozenset()
        self._guarded = False
        self._leave = set(leave)
        self.torch_names = {"torch"}
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                self.torch_names |= {a.asname for a in node.names if a.asname and a.name == "torch"}
            elif _defines_is_cuda(node):
                self._leave.add("is_cuda")

    def _fires(self, rule: Rule) -> bool:
        return rule not in self._leave

    def _is_torch(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self.torch_names

    def runtime(self, name: str, at: ast.AST) -> ast.expr:
        self.uses_runtime = True
        return ast.copy_location(ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load()), at)

    # Attributes and calls.

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load):
            return node
        if self._is_torch(node.value):
            if node.attr == "cuda":
                # Not torch's own even then, which the cuda_calls patch forwards to the NPU.
                return self.runtime("cuda" if self._fires("namespace") else "no_cuda", node)
            if node.attr == "compile":
                return self.runtime("eager", node)
        elif node.attr == "is_cuda" and self._fires("is_cuda"):
            node.attr = "is_npu"
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and callee == "cuda":
            is_namespace = isinstance(node.func.value, ast.Name) and node.func.value.id == RUNTIME
            if not is_namespace:
                node.func.attr = "npu"
        elif callee == "import_module" and node.args and isinstance(node.args[0], ast.Constant):
            package = str(node.args[0].value).partition(".")[0]
            if package in NVIDIA_PACKAGES:
                node.args[0] = ast.Call(self.runtime("require", node), [node.args[0]], [])
        elif callee in ("getattr", "hasattr") and len(node.args) > 1:
            name = node.args[1]
            if (
                isinstance(name, ast.Constant)
                and name.value == "is_cuda"
                and self._fires("is_cuda")
            ):
                name.value = "is_npu"
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        self.generic_visit(node)
        methods = {item.name for item in node.body if isinstance(item, ast.FunctionDef)}
        # Its callers now say npu(), and must still reach this method.
        if "cuda" in methods and "npu" not in methods:
            alias = ast.Assign([ast.Name("npu", ast.Store())], ast.Name("cuda", ast.Load()))
            node.body.append(ast.copy_location(alias, node.body[-1]))
        return node

    # Imports.

    def visit_Try(self, node: ast.Try) -> ast.AST:
        outer, body = self._guarded, ast.Module(node.body, [])
        self._guarded = outer or any(map(catches_import_error, node.handlers))
        self.generic_visit(body)
        self._guarded, node.body = outer, []
        self.generic_visit(node)
        node.body = body.body
        return node

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        checks = [check for alias in node.names for check in self._checks(alias.name, node)]
        statements = []
        for alias in node.names:
            # Without "as", the name that gets bound is the top-level package's.
            bound = alias.name if alias.asname else alias.name.partition(".")[0]
            statements.append(self._bind(alias.asname or bound, bound, node))
        return [*checks, *_merge(node, statements)]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        module = "." * node.level + (node.module or "")
        if module.partition(".")[0] in self._deferred:
            paths = {alias.asname or alias.name: f"{module}.{alias.name}" for alias in node.names}
            return [self._assign(*each, "import_when_called", node) for each in paths.items()]
        checks = self._checks(module, node)
        if node.level or node.names[0].name == "*":
            return [*checks, node]
        bound = [
            self._bind(a.asname or a.name, f"{node.module}.{a.name}", node) for a in node.names
        ]
        return [*checks, *_merge(node, bound)]

    def _checks(self, module: str, at: ast.stmt) -> list[ast.stmt]:
        """Return what must run before `module` is imported, to make that fail where it should."""
        parts = module.split(".")
        is_kernels = parts[0] in ("", "megatron") and parts[-1] in TRITON_MODULES
        if is_kernels and self._guarded:
            check = "refuse_triton"
        elif parts[0] in NVIDIA_PACKAGES:
            check = "require"
        else:
            return []
        call = ast.Call(self.runtime(check, at), [ast.Constant(module)], [])
        return [ast.copy_location(ast.Expr(call), at)]

    def _bind(self, name: str, path: str, at: ast.stmt) -> ast.stmt | None:
        """Return the statement that stands in for importing `path` as `name`, if one does."""
        if f"{path}.".startswith("torch.cuda.") and self._fires("namespace"):
            supplier = "import_from_cuda"
        elif f"{path}.".startswith("triton."):
            supplier = "refuse_triton" if self._guarded else "triton_stand_in"
        elif path in UNDECLARED_PACKAGES and not self._guarded:
            supplier = "import_or_defer"
        else:
            return None
        return self._assign(name, path, supplier, at)

    def _assign(self, name: str, path: str, supplier: str, at: ast.stmt) -> ast.stmt:
        call = ast.Call(self.runtime(supplier, at), [ast.Constant(path)], [])
        return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], call), at)


def _merge(node: ast.Import | ast.ImportFrom, replaced: list[ast.stmt | None]) -> list[ast.stmt]:
    """Keep the import for the names that nothing stands in for."""
    node.names = [alias for alias, new in zip(node.names, replaced, strict=True) if new is None]
    return [*([node] if node.names else []), *filter(None, replaced)]


def catches_import_error(handler: ast.ExceptHandler) -> bool:
    caught = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return any(kind is None or getattr(kind, "id", None) in _CATCHES_IMPORT for kind in caught)


def _defines_is_cuda(node: ast.AST) -> bool:
    """A module with an `is_cuda` attribute of its own cannot have its reads renamed."""
    if isinstance(node, ast.Attribute):
        return node.attr == "is_cuda" and isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.ClassDef):
        for item in node.body:
            named = [item, getattr(item, "target", None), *getattr(item, "targets", [])]
            if any("is_cuda" in (getattr(n, "name", ""), getattr(n, "id", "")) for n in named):
                return True
    return False
