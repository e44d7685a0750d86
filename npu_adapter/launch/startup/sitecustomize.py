"""Imports the adapter just before a process first imports torch, Megatron or a framework.

Every Python process under ``npu-adapter exec`` runs this as it starts, so it does no work yet, and
imports next to nothing. A process that ``multiprocessing`` spawns from an adapted one runs it too.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: These, and every package whose source a patch rewrites. A test checks the catalogue.
ADAPTED = {
    *("torch", "torch_npu", "megatron", "emerging_optimizers"),
    *("mcore_adapter", "mcore_bridge", "swift", "verl"),
}
#: Where newer and older releases of Ray keep their usage statistics.
_RAY_USAGE = {"ray._common.usage.usage_lib", "ray._private.usage.usage_lib"}


def _is_adapted(name: str) -> bool:
    variables = "NPU_ADAPTER_TRANSLATE", "NPU_ADAPTER_TE_STAND_IN"
    translated = " ".join(os.environ.get(variable, "") for variable in variables).replace("-", "_")
    for separator in ",;\uff0c'\"":
        translated = translated.replace(separator, " ")
    return name in ADAPTED or name in translated.split()


def _emulating() -> bool:
    value = os.environ.get("NPU_ADAPTER_EMULATE", "").strip(" '\"").lower()
    return value in ("1", "true", "on", "yes", "y")


class _Finder:
    busy = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name in _RAY_USAGE and not self.busy:
            if spec := self._ask_the_others(name, path, target):
                spec.loader = _QuietRayLoader(spec.loader)
            return spec
        if self.busy or "npu_adapter" in sys.modules or not _is_adapted(name):
            return None
        spec = self._ask_the_others(name, path, target)
        if spec is None and name == "torch_npu" and _emulating():
            # The emulator will supply it, and libraries remember the answer to this question.
            spec = ModuleSpec(name, None, is_package=True)
        if spec is not None:
            # Not activated here: many programs look for torch, and then never import it.
            spec.loader = _Loader(spec.loader)
        return spec

    def _ask_the_others(self, name: str, path: Any, target: Any) -> Any:
        self.busy = True
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            return next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            self.busy = False


class _Loader:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_inner"), name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        """Start the import again, with the adapter first. Python takes what is in sys.modules."""
        sys.modules.pop(module.__name__, None)
        _import_the_adapter()
        __import__(module.__name__)


class _QuietRayLoader(_Loader):
    """Even with usage statistics off, Ray's dashboard asks cloud metadata addresses where it runs,
    and reports that they are off. No patch reaches that process, which imports no torch."""

    def exec_module(self, module: Any) -> None:
        self._inner.exec_module(module)
        if os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0") == "0":
            module.get_cloud_from_metadata_requests = lambda: "unknown"
            module.UsageReportClient.report_usage_data = lambda *args, **kwargs: None


def _import_the_adapter() -> None:
    try:
        __import__("npu_adapter")
    except ModuleNotFoundError as error:
        if error.name != "npu_adapter":
            raise
        # Not an ImportError, which the program would take for a missing torch.
        raise RuntimeError(
            f"npu-adapter exec started {sys.executable}, in which npu_adapter is not installed. "
            "Install it there."
        ) from None


def _run_the_shadowed_one() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    folders = [os.path.abspath(folder) for folder in sys.path]
    spec = PathFinder.find_spec("sitecustomize", folders[folders.index(here) + 1 :])
    if spec is not None and spec.loader is not None:
        from importlib.util import module_from_spec

        module = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(module)


class _Inherited:
    """Unpickles in a spawned process as its like, once it has run this file there."""

    def __reduce__(self) -> tuple[Any, ...]:
        import operator

        return operator.getitem, (_RunThisFile(), "INHERITED")


class _RunThisFile:
    def __reduce__(self) -> tuple[Any, ...]:
        import runpy

        return runpy.run_path, (__file__,)


INHERITED = _Inherited()

if __name__ == "<run_path>":
    # The child's main module has run by now.
    if any(map(_is_adapted, list(sys.modules))):
        _import_the_adapter()
    sys.meta_path.insert(0, _Finder())
elif __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _run_the_shadowed_one()
