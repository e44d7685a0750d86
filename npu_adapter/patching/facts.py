"""Describes patches as plain data, for the command line and the generated manual page."""

from __future__ import annotations

import os
import sys
from typing import Any

from npu_adapter.errors import AdapterError, SettingsError
from npu_adapter.patching.activation import activate
from npu_adapter.patching.catalogue import built_in_patches, patch_modules, settings_in
from npu_adapter.patching.patch import Patch
from npu_adapter.patching.registry import Registry
from npu_adapter.patching.releases import parse_release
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
        "targets": [
            {"path": t.path, "releases": _releases(t.since, t.until)} for t in patch.all_targets
        ],
        "fix": patch.fix
        and {
            "releases": releases_of(patch),
            "upstream": list(patch.fix.upstream),
            "differs": patch.fix.differs,
        },
    }


def releases_of(patch: Patch) -> str:
    """Those in which a fix has something to do."""
    if patch.framework:
        return patch.framework.releases
    ours = [target for target in patch.targets if target.module.startswith("megatron.")]
    starts = [target.since for target in ours] or [None]
    ends = [target.until for target in ours] or [patch.fix.until if patch.fix else None]
    since = min(filter(None, starts), key=parse_release) if all(starts) else None
    until = max(filter(None, ends), key=parse_release) if all(ends) else None
    return _releases(since, until) or "all"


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


def _releases(since: str | None, until: str | None) -> str:
    if since and until:
        return since if since == until else f"{since} to {until}"
    if since or until:
        return f"from {since}" if since else f"up to {until}"
    return ""
