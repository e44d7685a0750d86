"""Finds and reads the files to scan. Nothing that is scanned is imported or run."""

from __future__ import annotations

import ast
import importlib.util
import os
import stat
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_adapter.errors import AdapterError
from npu_adapter.scanning import notebooks, shell_scripts
from npu_adapter.scanning.cuda_uses import Use, find_uses
from npu_adapter.settings import read_packages

_SUFFIXES = (".py", ".ipynb", *shell_scripts.SUFFIXES)


def scan(sources: list[str]) -> dict[str, Any]:
    unreadable: list[dict[str, Any]] = []
    files = [file for source in sources for file in _files(source, unreadable)]
    findings = []
    for file in dict.fromkeys(files):
        try:
            uses = _uses_in(file)
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError) as error:
            unreadable.append(_problem(file, error))
            continue
        is_translated = _is_translated(file)
        for use in uses:
            if is_translated and use.verdict == "only under run":
                use = use._replace(verdict="handled", note="translated")
            findings.append({"file": str(file), **use._asdict()})
    return {"files": len(files), "findings": findings, "unreadable": unreadable}


def _problem(file: object, error: Exception) -> dict[str, Any]:
    line = getattr(error, "lineno", None) or 0
    return {"file": str(file), "line": line, "error": getattr(error, "msg", str(error))}


def _is_translated(file: Path) -> bool:
    """Whether the file is Megatron's own, or is what one of the named packages imports."""
    file = file.resolve()
    for folder in file.parents:
        if folder.name == "megatron" and (folder / "core" / "package_info.py").is_file():
            return True
    for package in read_packages(os.environ):
        installed = [path.resolve() for path in _locate(package)]
        depth = package.count(".") + 1
        # A checkout that is not on the path yet.
        named = [
            path
            for path in (*file.parents, file.with_suffix(""))
            if ".".join(path.parts[-depth:]) == package and not installed
        ]
        if named or any(map(file.is_relative_to, installed)):
            return True
    return False


def _uses_in(file: Path) -> list[Use]:
    if not stat.S_ISREG(file.stat().st_mode):
        raise OSError("it is not a regular file")
    # As bytes, so that Python itself deals with a BOM, CRLF and a declared encoding.
    content = file.read_bytes()
    if shell_scripts.is_shell_script(file):
        return shell_scripts.find_uses(content)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if file.suffix == ".ipynb":
            return find_uses(notebooks.parse(content, str(file)))
        return find_uses(ast.parse(content, str(file)))


def _files(source: str, unreadable: list[dict[str, Any]]) -> list[Path]:
    roots = [Path(source)] if os.path.exists(source) else _locate(source)
    if not roots:
        raise AdapterError(
            f"{source!r} is neither a path nor an installed package. Check the name."
        )
    files = [file for root in roots for file in _walk(root, unreadable)]
    if not files:
        raise AdapterError(
            f"{source!r} holds no Python files or shell scripts. Give a script or a source folder."
        )
    return files


def _locate(package: str) -> list[Path]:
    # Only the top level is looked up, since looking deeper would import the parents.
    top, *rest = package.replace("-", "_").split(".")
    spec = importlib.util.find_spec(top) if top.isidentifier() and top != "__main__" else None
    if spec is None:
        return []
    if not spec.submodule_search_locations:
        return [Path(spec.origin)] if spec.origin and spec.has_location and not rest else []
    paths = [Path(root, *rest) for root in spec.submodule_search_locations]
    found = [p for path in paths for p in (path, path.with_suffix(".py")) if p.exists()]
    return found[:1] if rest else found


def _walk(root: Path, unreadable: list[dict[str, Any]]) -> Iterator[Path]:
    if not root.is_dir():
        yield root
        return
    seen = {root.resolve()}
    for folder, folders, names in os.walk(
        root,
        followlinks=True,
        onerror=lambda error: unreadable.append(_problem(error.filename, error)),
    ):
        # Hidden folders and virtual environments hold other people's code.
        kept = []
        for name in sorted(folders):
            real = Path(folder, name).resolve()
            if not (name.startswith(".") or real in seen or os.path.exists(real / "pyvenv.cfg")):
                seen.add(real)
                kept.append(name)
        folders[:] = kept
        yield from filter(_is_source, (Path(folder, name) for name in sorted(names)))


def _is_source(file: Path) -> bool:
    """A shell script is also known by its first line. One that cannot be read may be anything."""
    return file.name.endswith(_SUFFIXES) or (
        os.access(file, os.R_OK) and shell_scripts.is_shell_script(file)
    )
