"""Reads the Python in a Jupyter notebook."""

from __future__ import annotations

import ast
import json
import re

# Cell magics whose body is Python still.
_PYTHON_CELLS = re.compile(r"%%(time|timeit|capture|prun|debug|(write)?file\s.*\.py)\b")
_LINE_MAGIC = re.compile(
    r"^([ \t]*)(?:%time(?:it)?[ \t]+(?!-)(.*)|(?:\w+\s*=\s*)?[%!](?!=).*|.*\?)$"
)


def parse(content: bytes, path: str) -> ast.Module:
    """Its code cells as one module. Lines are counted through those cells, in order."""
    try:
        cells = [cell for cell in json.loads(content)["cells"] if cell["cell_type"] == "code"]
        sources = ["".join(cell["source"]) for cell in cells]
    except (KeyError, TypeError) as error:
        raise ValueError("it is not a notebook of format 4") from error
    body, lines_before = [], 0
    for source in sources:
        if not source.startswith("%%") or _PYTHON_CELLS.match(source):
            body += _parse_cell("\n" * lines_before + source, path).body
        lines_before += len(source.splitlines())
    return ast.Module(body, [])


def _parse_cell(source: str, path: str) -> ast.Module:
    try:
        return ast.parse(source, path)
    except SyntaxError:
        lines = (
            _LINE_MAGIC.sub(lambda magic: magic[1] + (magic[2] or "pass"), line)
            for line in source.splitlines()
        )
        return ast.parse("\n".join(lines), path)
