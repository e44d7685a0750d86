"""What ``import npu_adapter`` does."""

from __future__ import annotations

import importlib.util
import logging
import os
import re
import runpy
import sys
from pathlib import Path
from typing import Any

from npu_adapter import log, python_compat
from npu_adapter.errors import AdapterError
from npu_adapter.patching import import_hook, neighbours
from npu_adapter.patching.catalogue import built_in_patches, settings_in
from npu_adapter.patching.host import why_no_npu
from npu_adapter.patching.registry import Registry
from npu_adapter.settings import TE_STAND_IN, TRANSLATE, Settings
from npu_adapter.version import __version__

#: What the command's own child processes run, by ``python -c``.
CHILD_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    "from npu_adapter.launch.process import serve; serve(*sys.argv[1:3])"
)
_registry: Registry | None = None


def activate() -> Registry:
    """Build this process's registry, once, and set it to work if there is a device."""
    global _registry
    if _registry is None:
        _registry = import_hook.installed_registry() or _build()
    return _registry


def started_as_command() -> bool:
    """Tell whether this process is ``npu-adapter``, ``python -m npu_adapter`` or their child."""
    arguments = iter(sys.orig_argv[1:])
    for argument in arguments:
        # The interpreter's options that take a value. Each may be joined to it, as in -Bmname.
        if option := re.fullmatch(r"-[a-zA-Z]*?([cmWX])(.*)", argument, re.DOTALL):
            value = option[2] or next(arguments, "")
            if option[1] in "cm":
                return (option[1], value) in (("m", "npu_adapter"), ("c", CHILD_PROGRAM))
        elif argument == "--check-hash-based-pycs":
            next(arguments, "")
        elif argument == "-" or not argument.startswith("-"):
            return os.path.basename(argument) == "npu-adapter"
    return False


def _build() -> Registry:
    patches = built_in_patches()
    settings = settings_in(os.environ)
    if not settings.on:
        return Registry(patches, settings, idle="NPU_ADAPTER=0")
    idle = None if settings.emulate else why_no_npu()
    registry = Registry(patches, settings, idle)
    if idle:
        if settings.log_level < logging.INFO:
            log.configure(settings.log_level)
            log.logger.debug("not active: %s", idle)
        return registry
    log.configure(settings.log_level)
    # Loading torch_npu, above, may itself have brought in transfer_to_npu.
    for neighbour in neighbours.present():
        registry.defer_to(neighbour)
    if not registry.idle:
        _refuse_if_late(settings)
    if settings.emulate:
        from npu_adapter import emulator

        emulator.start()
    # Patches on torch itself are applied now, before the script's next line runs.
    importlib.import_module("torch")
    registry.start()
    import_hook.install(registry)
    _follow_into_spawned_processes()
    if log.is_rank_zero():
        _announce(registry, settings)
    return registry


def _refuse_if_late(settings: Settings) -> None:
    for module in (
        "megatron.core",
        "megatron.training",
        *settings.translate,
        *settings.te_stand_in,
    ):
        if module in sys.modules:
            raise AdapterError(
                f"npu_adapter was imported after {module}, which is too late to adapt it. Move "
                "'import npu_adapter' above every import that loads it."
            )


class _ImportAdapter:
    """Unpickles as the finder of ``exec``, so that a child which needs no torch loads none."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Where another adapter has taken over, the child is left to it as well.
        if activate().idle:
            return str, ()
        finder = Path(__file__).parents[1] / "launch" / "startup" / "sitecustomize.py"
        return runpy.run_path(str(finder), run_name="parent")["INHERITED"].__reduce__()


def _follow_into_spawned_processes() -> None:
    """Activate in children too, even where their main module does not import the adapter."""
    python_compat.inherited_by_children()["npu_adapter"] = _ImportAdapter()


def _announce(registry: Registry, settings: Settings) -> None:
    import torch_npu

    patches = [entry.patch for entry in registry.off()]
    off = [patch.name for patch in patches if patch.default or patch.name in settings.enable]
    device = (
        "EMULATED NPUs (host memory, not Ascend hardware)"
        if settings.emulate
        else f"{torch_npu.npu.device_count()} NPUs, torch_npu {torch_npu.__version__}"
    )
    summary = f"{__version__} on {device}: {len(registry.status()) - len(patches)} patches on"
    if off:
        summary += f", {len(off)} off" + (f" ({', '.join(off)})" if len(off) <= 5 else "")
    log.logger.info("%s", summary)
    for variable, named in (TRANSLATE, settings.translate), (TE_STAND_IN, settings.te_stand_in):
        for name in named:
            if importlib.util.find_spec(name.partition(".")[0]) is None:
                log.warn_once(f"{variable} names {name}, which is not on the path. Check the name.")
