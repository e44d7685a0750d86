"""Rewrites the strings that name a device, and the places where they meet other strings.

A literal that is used as a value becomes the NPU's name. One that is a key, a choice or part of a
path stays. Where a device's name is compared or looked up, `spellings` accepts both. Those checks
are exact. In Megatron, names decide where they are put, so that its other code runs as it was
written. Elsewhere every comparison of two variables gets them.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable

#: Returns the expression for one of `translation.runtime`'s names, placed at a node.
Runtime = Callable[[str, ast.AST], ast.expr]

_DEVICE = re.compile(r"cuda(:(\d*|%[dis]|\{\w*\}))?")
_TENSOR_TYPE = re.compile(r"torch\.cuda\.[A-Za-z0-9]+Tensor")
_DEVICE_WORD = re.compile(r"(.*_)?(dev|device|accelerator)(_(type|name|str))?", re.IGNORECASE)

_PATH_CALLS = {"join", "joinpath", "open", "Path", "listdir", "makedirs", "which", "exists"}
_PARSER_CALLS = {"add_argument", "set_defaults", "option", "argument", "Choice", "getenv"}
_TEXT_KEYWORDS = {"choices", "dest"}
_DEVICE_KEYWORDS = {"device", "device_type", "device_map", "map_location"}
_BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
_BY_KEY = {"get", "pop", "setdefault"}
_TEXT_METHODS = {
    *"startswith endswith removeprefix replace strip lstrip".split(),  # noqa: SIM905
    *"find index count split rsplit partition rpartition".split(),  # noqa: SIM905
}
_SEQUENCES = (ast.Tuple, ast.List, ast.Set)


def is_cuda_string(text: str) -> bool:
    return bool(_DEVICE.fullmatch(text) or _TENSOR_TYPE.fullmatch(text))


def _is_literal(node: ast.AST | None) -> bool:
    return (
        isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and is_cuda_string(node.value)
    )


def _literals(node: ast.AST | None) -> list[ast.AST]:
    """The device literals that an expression is, chooses between, or lists."""
    if isinstance(node, _SEQUENCES):
        return [literal for item in node.elts for literal in _literals(item)]
    if isinstance(node, ast.IfExp):
        return [*_literals(node.body), *_literals(node.orelse)]
    if isinstance(node, ast.BoolOp):
        return [literal for value in node.values for literal in _literals(value)]
    if isinstance(node, ast.JoinedStr):
        starts_as_device = len(node.values) == 2 and getattr(node.values[0], "value", 0) == "cuda:"
        return [node.values[0]] if starts_as_device else []
    return [node] if node and _is_literal(node) else []


def _last_name(node: ast.AST | None) -> str:
    if isinstance(node, ast.Subscript):
        return str(getattr(node.slice, "value", "")) if isinstance(node.slice, ast.Constant) else ""
    return getattr(node, "attr", None) or getattr(node, "id", "")


class DeviceStrings(ast.NodeTransformer):
    """Each `visit_` method marks the literals that stay before it descends to them."""

    def __init__(
        self, tree: ast.Module, runtime: Runtime, torch_names: set[str], any_name: bool
    ) -> None:
        self._any_name = any_name
        self._runtime, self._torch_names = runtime, torch_names
        self._text: set[ast.AST] = set()
        self._holders: set[str] = set()
        self._device_classes: set[str] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign | ast.AnnAssign) and _literals(node.value):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                self._holders |= set(map(_last_name, targets)) - {""}
            elif isinstance(node, ast.ImportFrom) and node.module == "torch":
                self._device_classes |= {
                    a.asname or a.name for a in node.names if a.name == "device"
                }
            elif annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
                self._text.add(annotation)
            if isinstance(node, ast.AnnAssign):
                self._text.add(node.annotation)

    def visit(self, node: ast.AST) -> ast.AST:
        return node if node in self._text else super().visit(node)

    def _keep(self, nodes: Iterable[ast.AST | None]) -> None:
        self._text.update(literal for node in nodes for literal in _literals(node))

    def _through(self, function: str, node: ast.expr) -> ast.expr:
        return ast.copy_location(ast.Call(self._runtime(function, node), [node], []), node)

    def _is_torchs(self, node: ast.AST) -> bool:
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id in self._torch_names

    def _may_name_device(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            if _last_name(node.func) == "str":
                return any(map(self._may_name_device, node.args))
            is_cleaned = _last_name(node.func) in ("lower", "strip")
            return is_cleaned and self._may_name_device(getattr(node.func, "value", node.func))
        if isinstance(node, ast.Attribute) and node.attr == "type":
            return self._may_name_device(node.value)
        name = _last_name(node)
        is_named = name in self._holders or bool(_DEVICE_WORD.fullmatch(name))
        return bool(_literals(node)) or (is_named and not self._is_torchs(node))

    # Where a literal is a value.

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if _is_literal(node):
            node.value = str(node.value).replace("cuda", "npu", 1)
        return node

    # Where it is text.

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        return node if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        self._keep(node.keys)
        return self.generic_visit(node)

    def _visit_sequence(self, node: ast.Tuple | ast.List | ast.Set) -> ast.AST:
        # Choices, or a command line.
        if all(isinstance(getattr(item, "value", None), str) for item in node.elts):
            self._keep(node.elts)
        return self.generic_visit(node)

    visit_Tuple = visit_List = visit_Set = _visit_sequence

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        if any(_last_name(base).endswith("Enum") for base in node.bases):
            self._keep(item.value for item in node.body if isinstance(item, ast.Assign))
        return self.generic_visit(node)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        texts = [part for part in node.values if isinstance(part, ast.Constant)]
        if not _literals(node) and len(node.values) > 1:
            self._text.update(texts)
        self.generic_visit(node)
        if any(re.search(r"/|\.\w+$", str(text.value)) for text in texts):
            for part in node.values:
                if isinstance(part, ast.FormattedValue):
                    part.value = self._in_path(part.value)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if not isinstance(node.op, ast.Div | ast.Add):
            return self.generic_visit(node)
        # Parts of a path or of a longer text. Only "cuda:" + index makes a device.
        is_device = getattr(node.left, "value", None) == "cuda:"
        self._keep(side for side in (node.left, node.right)[is_device:] if _is_literal(side))
        self.generic_visit(node)
        if isinstance(node.op, ast.Div):
            node.right = self._in_path(node.right)
        return node

    def _in_path(self, node: ast.expr) -> ast.expr:
        return self._through("as_cuda", node) if _last_name(node) in self._holders else node

    # Where two names meet.

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        left, operator, right = node.left, node.ops[0], node.comparators[0]
        sides = [left, *node.comparators]
        has_literal = any(map(_literals, sides))
        is_open = not any(isinstance(side, ast.Constant) for side in sides)
        may_be_device = self._any_name or any(map(self._may_name_device, sides))
        if not has_literal and not (is_open and may_be_device):
            return self.generic_visit(node)
        if all(isinstance(op, ast.Eq | ast.NotEq) for op in node.ops):
            self._keep(sides)
            self.generic_visit(node)
            node.left, *node.comparators = (
                side if isinstance(side, ast.Constant) else self._through("as_cuda", side)
                for side in (node.left, *node.comparators)
            )
        elif len(node.ops) == 1 and isinstance(operator, ast.In | ast.NotIn):
            self._keep([left, right])
            self.generic_visit(node)
            node.comparators = [self._through("among", node.comparators[0])]
        else:
            self.generic_visit(node)
        return node

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
        if not _is_literal(node.value):
            return node
        as_written = ast.MatchValue(ast.Constant(getattr(node.value, "value", None)))
        return ast.copy_location(ast.MatchOr([as_written, self.generic_visit(node)]), node)  # type: ignore[list-item]

    def visit_MatchMapping(self, node: ast.MatchMapping) -> ast.AST:
        self._keep(node.keys)
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        is_type = _last_name(node.value) == "Literal"
        by_device = not is_type and self._may_name_device(node.slice)
        self._keep([node.slice])
        self.generic_visit(node)
        if by_device:
            node.value = self._through("either", node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee = _last_name(node.func)
        method = node.func if isinstance(node.func, ast.Attribute) else None
        is_torchs = self._is_torchs(node.func) or callee in self._device_classes
        receiver = None
        devices: list[int] = []
        self._keep(keyword.value for keyword in node.keywords if keyword.arg in _TEXT_KEYWORDS)
        if is_torchs:
            devices = [
                place
                for place, argument in enumerate(node.args)
                if not isinstance(argument, ast.Starred | ast.Constant)
                and (self._may_name_device(argument) or callee in ("device", *self._device_classes))
            ]
        elif callee in _PARSER_CALLS or callee in _PATH_CALLS:
            self._keep([*node.args, *(keyword.value for keyword in node.keywords)])
        elif callee in _BY_NAME and not method and len(node.args) > 1:
            if self._may_name_device(node.args[1]):
                self._keep(node.args[1:2])
                node.func = self._through("by_either_name", node.func)
        elif method and callee in _BY_KEY and node.args and self._may_name_device(node.args[0]):
            self._keep(node.args[:1])
            receiver = "either"
        elif method and callee in _TEXT_METHODS and node.args and _literals(node.args[0]):
            self._keep(node.args[:1])
            receiver = "as_cuda"
        self.generic_visit(node)
        if method and receiver:
            method.value = self._through(receiver, method.value)
        for place in devices:
            node.args[place] = self._through("to_npu", node.args[place])
        if callee in _PATH_CALLS:
            node.args = [self._in_path(argument) for argument in node.args]
        elif callee not in _PARSER_CALLS:
            for keyword in node.keywords:
                if keyword.arg in _DEVICE_KEYWORDS and not isinstance(keyword.value, ast.Constant):
                    keyword.value = self._through("to_npu", keyword.value)
        return node
