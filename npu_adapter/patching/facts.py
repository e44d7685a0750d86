"""Describes patches as plain data, for the command line and the generated manual page."""

from __future__ import annotations

import os
import sys
from typing import Any

from npu_adapter.errors import AdapterError, SettingsError
from npu_adapter.patching.activation import activate
from npu_adapter.patching.catalogue import built_in_patches, patch_modules, settings_in
from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.registry import Registry
from npu_adapter.settings import DISABLE, ENABLE


def describe(patch: Patch) -> dict[str, Any]:
    return {
        "name": patch.name,
        "summary": patch.reason,
        "why": (sys.modules[patch_modules()[patch.name]].__doc__ or "").strip(),
        "switch": f"{DISABLE if patch.default else ENABLE}={patch.name}",
        "needs": list(patch.needs),
        "translates": list(patch.translates),
        "framework": patch.framework.releases if patch.framework else None,
        "stand_ins": [stand_in.package for stand_in in patch.stand_ins],
        "targets": [{"path": t.path, "releases": _releases(t)} for t in patch.all_targets],
    }


def describe_all_here() -> list[dict[str, Any]]:
    """Add the state that each patch has right after ``import npu_adapter`` on this machine."""
    patches = built_in_patches()
    try:
        registry = activate()
    except SettingsError:
        raise
    except AdapterError as error:
        cause = str(error).splitlines()[0]
        registry = Registry(
            patches, settings_in(os.environ), idle=f"{cause} (see npu-adapter doctor)"
        )
    states = {record.name: record for record in registry.status()}
    return [
        {**describe(patch), "state": states[patch.name].state, "reason": states[patch.name].reason}
        for patch in patches
    ]


def _releases(target: Target) -> str:
    if target.since and target.until:
        return f"{target.since} to {target.until}"
    if target.since or target.until:
        return f"from {target.since}" if target.since else f"up to {target.until}"
    return ""
