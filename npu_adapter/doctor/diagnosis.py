"""The doctor's checks. Each finding comes with its fix."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from packaging.version import Version

from npu_adapter.doctor import inventory
from npu_adapter.errors import AdapterError
from npu_adapter.patching import releases
from npu_adapter.patching.host import SET_ENV, check_pair

# The CANN that each torch_npu was released with, newest first. From Ascend's compatibility table,
# and for 2.10.0.post2 from its release branch, 26.0.0.
_CANN_FOR = {
    **dict.fromkeys(["2.14.0", "2.13.0", "2.12.0.post3"], "9.2"),
    **dict.fromkeys(["2.12.0.post2", "2.12.0"], "9.1"),
    "2.11.0.post3": "9.2",
    **dict.fromkeys(["2.11.0.post2", "2.11.0"], "9.1"),
    "2.10.0.post7": "9.2",
    **dict.fromkeys(["2.10.0.post6", "2.10.0.post4"], "9.1"),
    **dict.fromkeys(["2.10.0.post2", "2.10.0"], "9.0"),
    "2.9.0.post9": "9.2",
    **dict.fromkeys(["2.9.0.post8", "2.9.0.post6"], "9.1"),
    "2.9.0.post2": "9.0",
    "2.9.0": "8.5",
}
_READ_TORCH = (2, 14)
_TESTED_TORCH = ((2, 10), (2, 13))
_TESTED_WITH_MS_SWIFT = ((0, 16), (0, 19))


class Finding(NamedTuple):
    level: Literal["error", "warning", "note"]
    problem: str
    fix: str


def check_versions(facts: Mapping[str, Any]) -> Iterator[Finding]:
    torch, torch_npu, cann = facts["torch"], facts["torch_npu"], facts["cann"]
    if torch and torch_npu:
        try:
            check_pair(torch, torch_npu)
        except AdapterError as error:
            yield from_error(str(error))
    if torch and _minor(torch) == _READ_TORCH:
        yield Finding(
            "note",
            f"The adapter was compared with the source of torch_npu for torch {torch}, but has not "
            "run on that wheel.",
            "Run npu-adapter check.",
        )
    elif torch and not _TESTED_TORCH[0] <= _minor(torch) <= _TESTED_TORCH[1]:
        tested = " to ".join(map(releases.format_release, _TESTED_TORCH))
        yield Finding("warning", f"torch {torch} is outside the tested range.", f"Prefer {tested}.")
    if torch_npu and cann:
        yield from _check_cann(torch_npu, cann)
    if facts["card_nodes"] and not torch_npu:
        yield Finding(
            "error",
            "This machine has Ascend cards, but torch_npu is not installed.",
            "Install the torch_npu that has the same major and minor version as torch.",
        )


def _check_cann(wheel: str, cann: str) -> Iterator[Finding]:
    torch_npu = wheel.partition("+")[0]

    def numbers(version: str) -> tuple[int, ...]:
        # A release candidate needs what its release does.
        return *Version(version).release, Version(version).post or 0

    # A release that the table lacks needs at least what the one before it did.
    known = next((version for version in _CANN_FOR if numbers(version) <= numbers(torch_npu)), "")
    wanted = _CANN_FOR.get(known, "")
    if _minor(cann) < _minor(wanted) or (known == torch_npu and _minor(cann) != _minor(wanted)):
        wanted += "" if known == torch_npu else " or later"
        yield Finding(
            "warning",
            f"torch_npu {torch_npu} was released for CANN {wanted}, and this is CANN {cann}.",
            f"Install CANN {wanted}, or the torch_npu that was released with your CANN.",
        )
    elif known != torch_npu:
        yield Finding(
            "note",
            f"The adapter has no record of the CANN that torch_npu {torch_npu} was released for.",
            f"Look for CANN {cann} in its release notes, and run npu-adapter check.",
        )


def check_chips(names: Iterable[str], cann: str | None = None) -> Iterator[Finding]:
    for name in sorted(set(names)):
        if re.search(r"Ascend(950|910_95)", name):
            if cann and _minor(cann) < (9, 1):
                yield Finding(
                    "note",
                    f"{name} is an A5, but CANN {cann} lacks some of its FP8 operators.",
                    "To train in FP8, install CANN 9.1 or later.",
                )
        elif not re.search(r"910(B|_93)", name):
            yield Finding(
                "warning",
                f"{name} is not an Atlas A2, A3 or A5, the chips that the adapter supports.",
                "Run npu-adapter check before you train on it.",
            )


def check_megatron(copies: list[Path]) -> Iterator[Finding]:
    if not copies:
        yield Finding("error", "No Megatron is on the path.", "Run pip install megatron-core.")
        return
    try:
        winner = releases.read_megatron(copies[0])
    except AdapterError as error:
        yield from_error(str(error))
        return
    supported = " to ".join(map(releases.format_release, (releases.OLDEST, releases.NEWEST)))
    if not releases.OLDEST <= winner.release <= releases.NEWEST:
        level: Any = "error" if winner.release < releases.OLDEST else "warning"
        yield Finding(level, f"{winner} is not a supported release.", f"Use one of {supported}.")
    if inventory.is_importable("mcore_bridge") and winner.release not in _TESTED_WITH_MS_SWIFT:
        yield Finding(
            "note" if (0, 16) <= winner.release <= (0, 19) else "warning",
            f"ms-swift and mcore-bridge are tested on Megatron 0.16 and 0.19, not on {winner}.",
            "For them, install megatron-core==0.19.2, or 0.16.1 on a Python before 3.12.",
        )
    if len(copies) > 1:
        yield Finding(
            "warning",
            f"{winner} hides the one in {', '.join(str(core.parent) for core in copies[1:])}.",
            "If that is not meant, take it off PYTHONPATH or uninstall it. A script's own folder "
            "comes before all of these.",
        )


def check_neighbours(environ: Mapping[str, str]) -> Iterator[Finding]:
    for package, name in ("mindspeed", "MindSpeed"), ("megatron_adaptor", "MegatronAdaptor"):
        if inventory.is_importable(package):
            yield Finding(
                "warning",
                f"{name} is installed. npu_adapter is disabled where a script imports it.",
                "Remove that import from your scripts, or uninstall it.",
            )
    if environ.get("TORCH_TRANSFER_TO_NPU") == "1":
        yield Finding(
            "warning",
            "TORCH_TRANSFER_TO_NPU=1 rewrites torch for the whole process, in place of cuda_calls.",
            "Unset it.",
        )


def check_environment(environ: Mapping[str, str]) -> Iterator[Finding]:
    visible = environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if "CUDA_VISIBLE_DEVICES" in environ and visible is None:
        yield Finding(
            "warning",
            "CUDA_VISIBLE_DEVICES is set, but it does not select NPUs.",
            "Set ASCEND_RT_VISIBLE_DEVICES instead.",
        )
    if visible is not None and not _is_ascending(visible):
        yield Finding(
            "error",
            "ASCEND_RT_VISIBLE_DEVICES is not a list of ascending numbers, so it hides cards.",
            "Write it like 0,1,2,3, without spaces, or unset it.",
        )
    if "PYTORCH_NPU_ALLOC_CONF" in environ and "PYTORCH_ALLOC_CONF" in environ:
        yield Finding(
            "error",
            "PYTORCH_NPU_ALLOC_CONF and PYTORCH_ALLOC_CONF are both set, which torch_npu refuses.",
            "Unset one of them.",
        )
    if "PYTORCH_CUDA_ALLOC_CONF" in environ:
        yield Finding(
            "warning",
            "PYTORCH_CUDA_ALLOC_CONF does not reach the NPU's allocator.",
            "Set PYTORCH_NPU_ALLOC_CONF instead.",
        )
    if environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1":
        problem = "CUDA_DEVICE_MAX_CONNECTIONS is 1, which Megatron refuses together with FSDP."
        yield Finding("note", problem, "Unset it for FSDP jobs. The NPU itself ignores it.")
    else:
        yield Finding(
            "warning" if "CUDA_DEVICE_MAX_CONNECTIONS" in environ else "note",
            "CUDA_DEVICE_MAX_CONNECTIONS is not 1, which Megatron's argument check demands for "
            "tensor or context parallelism.",
            "Set it to 1 for such jobs. The NPU itself ignores it.",
        )


def check_trial(trial: Mapping[str, Any], facts: Mapping[str, Any]) -> Iterator[Finding]:
    stage, error = trial["stage"], trial.get("error")
    if error and stage in ("torch", "torch_npu"):
        fix = f"Source {SET_ENV}." if facts["torch_npu"] else "Install torch, or reinstall it."
        if facts["torch_npu"] and inventory.torch_is_cuda_build():
            fix = f"Install the CPU build of torch: torch_npu refuses this CUDA build. {fix}"
        yield Finding("error", f"import {stage} fails: {error}", fix)
    elif error and stage == "megatron":
        yield Finding(
            "error",
            f"Importing {trial.get('module', 'megatron.core')} fails: {error}",
            "Install what it lacks, or another release of megatron-core.",
        )
    elif error:
        yield from_error(f"import npu_adapter fails: {error}")
    elif trial["idle"] == "NPU_ADAPTER=0":
        yield Finding("warning", "NPU_ADAPTER=0 turns the adapter off.", "Unset it.")
    elif trial["idle"] and facts["card_nodes"] and facts["torch_npu"]:
        yield Finding(
            "error",
            f"The adapter is not active, although this machine has cards: {trial['idle']}.",
            "Check ASCEND_RT_VISIBLE_DEVICES, and that npu-smi info works for this user.",
        )
    elif trial["idle"]:
        yield Finding(
            "note",
            f"The adapter changes nothing here ({trial['idle']}), so no patch was tried.",
            "Run npu-adapter doctor --emulate to try them on the emulator.",
        )


def from_error(message: str) -> Finding:
    """The adapter's own errors end with their fix."""
    problem, _, fix = message.rpartition(". ")
    return Finding("error", f"{problem}." if problem else fix, fix)


def _minor(version: str) -> releases.Release:
    return releases.release_of(version) or (0, 0)


def _is_ascending(text: str) -> bool:
    numbers = [int(n) for n in text.split(",")] if re.fullmatch(r"\d+(,\d+)*", text) else []
    return bool(numbers) and numbers == sorted(set(numbers))
