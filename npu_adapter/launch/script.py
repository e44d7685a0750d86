"""Runs a user's script or module as the main module, translated like Megatron."""

from __future__ import annotations

import builtins
import functools
import importlib.util
import operator
import os
import pkgutil
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from multiprocessing import spawn
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from npu_adapter.errors import AdapterError
from npu_adapter.patching.activation import activate
from npu_adapter.patching.catalogue import settings_in
from npu_adapter.settings import NEVER_TRANSLATED, TRANSLATE
from npu_adapter.translation.loading import translated_code
from npu_adapter.translation.stand_in_imports import needed_by

_MAIN_PATH, _MAIN_NAME = "init_main_from_path", "init_main_from_name"


def load(program: str, arguments: list[str], is_module: bool) -> Callable[[], None]:
    """Activate the adapter for the program, and return the call that runs it."""
    prepare(program, arguments, is_module)
    activate()
    return functools.partial(run_as_main, find_main(program) if is_module else None)


def prepare(program: str, arguments: list[str], is_module: bool = False) -> None:
    """Set the process up as Python would for the program. Call this before activation."""
    folder = Path.cwd() if is_module else Path(program).resolve().parent
    sys.argv = [program, *arguments]
    # As Python does for a script, in place of the entry that it made for this command.
    sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [str(folder)]
    _translate([*_modules_in(folder), *([program.partition(".")[0]] if is_module else [])])


def find_main(module: str) -> ModuleSpec:
    """What ``python -m`` would run. This imports the packages above it."""
    try:
        spec = importlib.util.find_spec(module)
        if spec and spec.submodule_search_locations is not None:
            module += ".__main__"
            spec = importlib.util.find_spec(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        spec = None
    if spec is None:
        raise AdapterError(f"there is no module {module!r}. Check the name, and the folder.")
    return spec


def run_as_main(spec: ModuleSpec | None = None) -> None:
    """Run the module that `spec` describes, or else the script that was prepared."""
    _follow_into_spawned_processes()
    main = sys.modules["__main__"] = ModuleType("__main__")
    if spec is None:
        path = str(Path(sys.argv[0]).absolute())
        vars(main).update(__loader__=SourceFileLoader("__main__", path), __cached__=None)
        code = _compile(path)
    else:
        path = sys.argv[0] = str(spec.origin)
        vars(main).update(
            __loader__=spec.loader, __cached__=spec.cached, __spec__=spec, __package__=spec.parent
        )
        code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
    vars(main).update(__file__=path, __builtins__=builtins)
    exec(code, vars(main))


def _modules_in(folder: Path) -> list[str]:
    """The modules beside a script are part of it."""
    names = [module.name for module in pkgutil.iter_modules([str(folder)])]
    for path in folder.iterdir():
        if path.name.isidentifier() and path.name not in (*names, *sys.modules) and path.is_dir():
            # A folder without __init__.py loses to an installed package of its name, as a folder
            # of data named "datasets" does.
            spec = importlib.util.find_spec(path.name)
            if spec and spec.origin is None and path.name != "__pycache__":
                names.append(path.name)
    return names


def _translate(names: list[str]) -> None:
    settings = settings_in(os.environ)
    if settings.why_off("megatron_source", default=True):
        return
    names = [n for n in names if n.isidentifier() and n not in (*NEVER_TRANSLATED, *sys.modules)]
    os.environ[TRANSLATE] = ",".join([*settings.translate, *names])


def _compile(path: str) -> CodeType:
    source = Path(path).read_bytes()
    if activate().translates("megatron"):
        offered = activate().stand_ins("__main__", is_translated=True)
        return translated_code(source, path, "__main__", needed_by(source, offered))
    return compile(source, path, "exec", dont_inherit=True)


def _follow_into_spawned_processes() -> None:
    """A spawned process runs the main module again, and must translate it too."""
    describe = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data = describe(name)
        # CANN's compiler pool hides the main module, and its workers need no torch.
        return _Preparation(data) if {_MAIN_PATH, _MAIN_NAME} & set(data) else data

    spawn.get_preparation_data = get_preparation_data


class _Preparation(dict[str, Any]):
    """What multiprocessing sends first. Unpickling it prepares the child."""

    def __init__(self, data: dict[str, Any]) -> None:
        # Kept apart, or a fork server would load the script as it is.
        self._script = data.pop(_MAIN_PATH, None)
        super().__init__(data)

    def __reduce__(self) -> tuple[Any, ...]:
        # The child gets its path and its name before it imports the adapter. A main module that is
        # given by name is left for multiprocessing, which finds it through the import hook.
        rest = {key: value for key, value in self.items() if key == _MAIN_NAME}
        first = {key: value for key, value in self.items() if key != _MAIN_NAME}
        steps = [_Call(spawn.prepare, first), _Call(_start_child, self._script), rest]
        return operator.getitem, (steps, -1)


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _start_child(script: str | None) -> None:
    _follow_into_spawned_processes()
    activate()
    if script:
        main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__mp_main__")
        vars(main).update(__file__=script, __cached__=None, __package__="")
        exec(_compile(script), vars(main))
