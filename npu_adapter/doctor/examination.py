"""Puts the doctor's report together. It imports no torch, so it works when that fails."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path
from typing import Any

from npu_adapter.doctor import diagnosis, inventory, launch_variables
from npu_adapter.doctor.diagnosis import Finding
from npu_adapter.doctor.redaction import redacted
from npu_adapter.doctor.trial import try_out
from npu_adapter.errors import AdapterError, SettingsError
from npu_adapter.patching.catalogue import settings_in
from npu_adapter.patching.releases import read_megatron
from npu_adapter.settings import DISABLE, ENABLE, Settings

# Only these are shown, so that a report can be pasted in public.
_SHOWN = re.compile(
    r"NPU_ADAPTER(_(EMULATE|ENABLE|DISABLE|LOG|TRANSLATE|CACHE|CHIP|FP8_AS_BF16))?"
    r"|(ASCEND_RT|CUDA)_VISIBLE_DEVICES"
    r"|ASCEND_(HOME_PATH|LAUNCH_BLOCKING)|CUDA_DEVICE_MAX_CONNECTIONS|PYTORCH_\w*ALLOC_CONF"
    r"|TASK_QUEUE_ENABLE|CPU_AFFINITY_CONF|HCCL_(BUFFSIZE|DETERMINISTIC|\w+_TIMEOUT)"
    r"|TORCH_(DEVICE_BACKEND_AUTOLOAD|TRANSFER_TO_NPU|NPU_USE_COMPATIBLE_IMPL)"
)


def examine(emulate: bool) -> dict[str, Any]:
    environ = {**os.environ, **({"NPU_ADAPTER_EMULATE": "1"} if emulate else {})}
    copies = inventory.megatron_copies()
    facts: dict[str, Any] = {
        **inventory.versions(),
        "platform": f"{platform.system()} {platform.machine()}",
        "card_nodes": inventory.card_nodes(),
        "megatron": [_describe(core, imported=not i) for i, core in enumerate(copies)],
        "environment": {name: environ[name] for name in sorted(environ) if _SHOWN.fullmatch(name)},
    }
    has_vllm = inventory.is_importable("vllm_ascend")
    findings = [
        *diagnosis.check_versions(facts),
        *diagnosis.check_megatron(copies),
        *diagnosis.check_neighbours(environ),
        *diagnosis.check_environment(environ),
        *launch_variables.check(environ),
        *(launch_variables.advise(environ, has_vllm) if facts["torch_npu"] else ()),
    ]
    try:
        settings = settings_in(environ)
    except SettingsError as error:
        findings.append(Finding("error", str(error), "Correct the variable, or unset it."))
        settings = Settings(on=False)
        environ = {**environ, "NPU_ADAPTER": "0"}
    trial, misfits = _try_patches(environ, settings)
    if trial.get("idle") != "NPU_ADAPTER=0" or "NPU_ADAPTER" in facts["environment"]:
        findings += diagnosis.check_trial(trial, facts)
    if not settings.emulate:
        findings += diagnosis.check_chips(trial.get("chips", []), facts["cann"])
    findings += (diagnosis.from_error(record["reason"]) for record in misfits.values())
    order = ["error", "warning", "note"]
    report = {
        **facts,
        "emulated": settings.emulate,
        "chips": trial.get("chips", []),
        "patches": [misfits.get(record["name"], record) for record in trial.get("patches", [])],
        "findings": [f._asdict() for f in sorted(findings, key=lambda f: order.index(f.level))],
    }
    return redacted(report, environ)


def _try_patches(environ: dict[str, str], settings: Settings) -> tuple[Any, dict[str, Any]]:
    """A patch that does not fit stops Megatron's import, so try again without it."""
    misfits: dict[str, Any] = {}
    environ = {**environ, "NPU_ADAPTER_EMULATE": str(int(settings.emulate))}
    if settings.emulate:
        environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    while True:
        trial = try_out(environ)
        error = trial.get("error", "")
        new = [
            r for r in trial.get("patches", []) if r["state"] == "skipped" and r["reason"] in error
        ]
        if not new:
            return trial, misfits
        misfits.update({record["name"]: {**record, "state": "does not fit"} for record in new})
        environ[DISABLE] = ",".join(settings.disable | set(misfits))
        environ[ENABLE] = ",".join(settings.enable - set(misfits))


def _describe(core: Path, imported: bool) -> dict[str, Any]:
    try:
        version = read_megatron(core).version
    except AdapterError:
        version = "unknown"
    return {"version": version, "path": str(core.parent), "imported": imported}
