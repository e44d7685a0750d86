"""Finds where the user's code asks about CUDA. Only requests are forwarded for everyone."""

from __future__ import annotations

import ast
import re
import sys
from pathlib import Path

NAMES = {"is_available", "device_count", "is_initialized"}
_HOLD_SETTINGS = {"args", "opt", "opts", "cfg", "config", "torch"}
# Queries, and what torch itself knows by identity or is NVIDIA's alone.
_STAYS_CUDAS = re.compile(
    r"(is|has)_\w+|device_count|get_(device_capability|arch_list|gencode_flags)"
    r"|_\w+|\w+Storage|\w+Error|CUDA\w+|cuda\w+|\w*graph\w*|MemPool|default_generators"
)
_MAY_ASK = re.compile(rb"is_cuda|cuda(\.| import .*)(is_|device_count)|[\"']cuda")


def is_request(member: str) -> bool:
    """Whether a member of torch.cuda may be forwarded for the whole process."""
    return member == "is_bf16_supported" or not _STAYS_CUDAS.fullmatch(member)


def question_lines(tree: ast.AST) -> list[int]:
    nodes = (node for node in ast.walk(tree) if isinstance(node, ast.expr | ast.stmt))
    return sorted({node.lineno for node in nodes if _asks(node)})


def main_script() -> str | None:
    """The path of the main module, unless that is part of an installed package."""
    # In a spawned process, __main__ is multiprocessing's until the script has run.
    main = sys.modules.get("__mp_main__")
    if getattr(main, "__name__", "") != "__mp_main__":
        main = sys.modules.get("__main__")
    path = getattr(main, "__file__", None)
    return path if path and not {"site-packages", "dist-packages"} & set(Path(path).parts) else None


def tree_that_asks(path: str) -> ast.Module | None:
    try:
        source = Path(path).read_bytes()
        tree = ast.parse(source) if _MAY_ASK.search(source) else None
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None  # An interactive, piped or frozen program has no source to read.
    return tree if tree and question_lines(tree) else None


def compares_device(node: ast.AST, name: str, of_tensor: bool = False) -> bool:
    """A comparison of two strings, such as an option with "cuda", is answered rightly."""
    if isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "startswith":
        sides = [node.func, *node.args]
    else:
        return False
    parts = [part for side in sides for part in ast.walk(side)]
    reads_device = any(
        isinstance(part, ast.Attribute)
        and (part.attr == "device" or (part.attr == "type" and not of_tensor))
        and getattr(part.value, "id", getattr(part.value, "attr", None)) not in _HOLD_SETTINGS
        for part in parts
    )
    return reads_device and any(
        isinstance(part, ast.Constant) and re.fullmatch(rf"{name}(:\d*)?", str(part.value))
        for part in parts
    )


def _asks(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        on_cuda = getattr(node.value, "attr", getattr(node.value, "id", None)) == "cuda"
        return node.attr == "is_cuda" or (on_cuda and node.attr in NAMES)
    if isinstance(node, ast.ImportFrom):
        return node.module == "torch.cuda" and any(alias.name in NAMES for alias in node.names)
    return compares_device(node, "cuda")
