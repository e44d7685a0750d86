"""Finds where a script asks about CUDA. Requests can be forwarded; questions cannot."""

from __future__ import annotations

import ast
import re
import sys
from pathlib import Path

from npu_adapter.log import warn_once

_QUESTIONS = {"is_available", "device_count", "is_initialized"}
# Queries, and what torch itself knows by identity or is NVIDIA's alone.
_STAYS_CUDAS = re.compile(
    r"(is|has)_\w+|device_count|get_(device_capability|arch_list|gencode_flags)"
    r"|_\w+|\w+Storage|\w+Error|CUDA\w+|cuda\w+|\w*graph\w*|MemPool|default_generators"
)
_MAY_ASK = re.compile(rb"is_cuda|cuda\.(is_|device_count)|[\"']cuda")


def is_request(member: str) -> bool:
    """Whether a member of torch.cuda may be forwarded for the whole process."""
    return member == "is_bf16_supported" or not _STAYS_CUDAS.fullmatch(member)


def question_lines(tree: ast.AST) -> list[int]:
    return sorted(
        {node.lineno for node in ast.walk(tree) if isinstance(node, ast.expr) and _asks(node)}
    )


def warn_about_main_script() -> None:
    path = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    try:
        source = Path(path).read_bytes()
        lines = question_lines(ast.parse(source)) if _MAY_ASK.search(source) else []
    except (OSError, SyntaxError, ValueError, RecursionError):
        return  # An interactive, piped or frozen program has no source to read.
    if lines:
        warn_once(
            f"{path} queries CUDA on line {', '.join(map(str, lines))}. CUDA is reported as "
            "unavailable, so that code may pick the CPU. To have the script translated like "
            "Megatron, start it with: python -m npu_adapter run SCRIPT ARGS"
        )


def _asks(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute):
        on_cuda = getattr(node.value, "attr", getattr(node.value, "id", None)) == "cuda"
        return node.attr == "is_cuda" or (on_cuda and node.attr in _QUESTIONS)
    if isinstance(node, ast.Compare):
        sides = [node.left, *node.comparators]
        # A comparison of two strings, such as an option with "cuda", is answered rightly.
        reads_device = any(
            isinstance(side, ast.Attribute) and side.attr in ("device", "type")
            for operand in sides
            for side in ast.walk(operand)
            if getattr(getattr(side, "value", None), "id", None) != "args"
        )
        return reads_device and any(map(_names_cuda, sides))
    return False


def _names_cuda(operand: ast.expr) -> bool:
    return any(
        isinstance(node, ast.Constant) and re.fullmatch(r"cuda(:\d*)?", str(node.value))
        for node in ast.walk(operand)
    )
