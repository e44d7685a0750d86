"""Run stock Megatron on Huawei Ascend NPUs: ``import npu_adapter`` before Megatron.

The names in ``__all__`` are this module's public interface; docs/api.md describes them.
"""

import os as _os
from typing import Any

from npu_adapter.errors import (
    AdapterError,
    CheckpointError,
    ConflictError,
    DriftError,
    KernelError,
    SettingsError,
    UnsupportedError,
)
from npu_adapter.patching.activation import activate as _activate
from npu_adapter.patching.activation import started_as_command as _started_as_command
from npu_adapter.patching.entries import PatchStatus
from npu_adapter.patching.patch import Patch, Target
from npu_adapter.settings import RECORD as _RECORD
from npu_adapter.version import __version__

__all__ = [
    "AdapterError",
    "CheckpointError",
    "ConflictError",
    "DriftError",
    "KernelError",
    "Patch",
    "PatchStatus",
    "SettingsError",
    "Target",
    "UnsupportedError",
    "__version__",
    "apply",
    "original",
    "register",
    "status",
    "undo",
]


def status() -> list[PatchStatus]:
    """Return each patch's name, state and the reason for that state."""
    return _activate().status()


def original(target: str) -> Any:
    """Return what ``"package.module:Class.name"`` is without the adapter's attribute patches."""
    return _activate().original(target)


def undo(name: str) -> None:
    """Put back the attributes that a patch replaced, and keep it and those that need it off."""
    _activate().undo(name)


def apply(name: str) -> None:
    """Turn on a patch that was undone or disabled, and those that were off for want of it."""
    _activate().apply(name)


def register(patch: Patch) -> None:
    """Add a patch of your own. Like the others, it is applied only where the adapter is active."""
    _activate().register(patch)


# The command line activates when it needs to: its doctor must run where activation fails.
if not _started_as_command():
    _activate()
if _RECORD in _os.environ:
    from npu_adapter.comparing import start as _recording

    _recording.when_megatron_is_imported()
