"""Runs a user's script as the main module, translated like Megatron."""

from __future__ import annotations

import builtins
import importlib.util
import os
import pkgutil
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from npu_adapter.patching.activation import activate
from npu_adapter.patching.catalogue import built_in_patches
from npu_adapter.settings import NEVER_TRANSLATED, TRANSLATE, read_settings
from npu_adapter.translation.loading import translated_code

_SCRIPT = "_NPU_ADAPTER_SCRIPT"


def prepare(script: str, arguments: list[str]) -> None:
    """Set the process up as Python would for the script. Call this before activation."""
    path = Path(script).absolute()
    folder = path.resolve().parent
    sys.argv = [script, *arguments]
    # As Python does for a script, in place of the entry that it made for this command.
    sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [str(folder)]
    _translate_siblings(folder)
    os.environ[_SCRIPT] = str(path)


def run_as_main() -> None:
    main = ModuleType("__main__")
    # A spawned process runs the main module again, by this name, and must translate it too.
    main.__spec__ = importlib.util.find_spec(__name__)
    sys.modules["__main__"] = main
    _execute(os.environ[_SCRIPT], vars(main))


def _translate_siblings(folder: Path) -> None:
    """The modules beside a script are part of it."""
    settings = read_settings(os.environ, [patch.name for patch in built_in_patches()])
    if settings.why_off("megatron_source", default=True):
        return
    names = [module.name for module in pkgutil.iter_modules([str(folder)])]
    names = [
        name
        for name in names
        if name.isidentifier() and name not in NEVER_TRANSLATED and name not in sys.modules
    ]
    os.environ[TRANSLATE] = ",".join([*settings.translate, *names])


def _execute(path: str, namespace: dict[str, Any]) -> None:
    source = Path(path).read_bytes()
    if activate().translates("megatron"):
        code = translated_code(source, path, "__main__")
    else:
        code = compile(source, path, "exec", dont_inherit=True)
    loader = SourceFileLoader("__main__", path)
    namespace.update(__file__=path, __loader__=loader, __builtins__=builtins, __package__=None)
    exec(code, namespace)


if __name__ == "__mp_main__":
    _namespace = {"__name__": __name__, "__spec__": __spec__}
    _execute(os.environ[_SCRIPT], _namespace)
    globals().update(_namespace)
