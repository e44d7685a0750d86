"""Reads the Python in a Jupyter notebook. IPython itself turns magics into calls."""

from __future__ import annotations

import ast
import contextlib
import json
import re

# Magics whose argument or body is Python. Any other cell is scanned if it parses.
_RUN_PYTHON = {"time", "timeit", "capture", "prun", "debug", "memit", "lprun", "mprun", "python"}


def parse(content: bytes, path: str) -> ast.Module:
    """Its code cells as one module. Lines are counted through those cells, in order."""
    try:
        cells = [cell for cell in json.loads(content)["cells"] if cell["cell_type"] == "code"]
        sources = ["".join(cell["source"]) for cell in cells]
    except (KeyError, TypeError) as error:
        raise ValueError("it is not a notebook of format 4") from error
    body, lines_before = [], 0
    for source in sources:
        body += _parse_cell(source, path, lines_before)
        lines_before += len(source.splitlines())
    return ast.Module(body, [])


def _parse_cell(source: str, path: str, lines_before: int) -> list[ast.stmt]:
    try:
        return ast.increment_lineno(ast.parse(source, path), lines_before).body
    except SyntaxError:
        python = _without_magics(source)
    # IPython drops the blank lines at the top.
    lines_before += source[: len(source) - len(source.lstrip())].count("\n")
    try:
        tree = ast.increment_lineno(ast.parse(python, path), lines_before)
    except SyntaxError as error:
        error.lineno = (error.lineno or 0) + lines_before
        raise
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [*tree.body, *(statement for call in calls for statement in _inside(call, path))]


def _without_magics(source: str) -> str:
    try:
        from IPython.core.inputtransformer2 import TransformerManager
    except ModuleNotFoundError as error:
        raise ValueError("reading its magics needs IPython: pip install ipython") from error
    return TransformerManager().transform_cell(source)


def _inside(call: ast.Call, path: str) -> list[ast.stmt]:
    """The Python that a magic runs or writes."""
    if getattr(call.func, "attr", "") not in ("run_line_magic", "run_cell_magic"):
        return []
    if len(call.args) < 2 or not all(isinstance(text, ast.Constant) for text in call.args):
        return []
    name, line, *cell = (str(ast.literal_eval(text)) for text in call.args)
    found = _after_options(line, path, call.lineno - 1) if name in _RUN_PYTHON else []
    try:
        return found + _parse_cell("".join(cell), path, call.lineno)
    except SyntaxError:
        if name in _RUN_PYTHON or line.strip().endswith(".py"):
            raise
        return found


def _after_options(line: str, path: str, lines_before: int) -> list[ast.stmt]:
    for word in re.finditer(r"(?<!\S)[^\s-]", line):
        with contextlib.suppress(SyntaxError):
            return _parse_cell(line[word.start() :], path, lines_before)
    return []
