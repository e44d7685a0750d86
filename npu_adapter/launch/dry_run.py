"""Runs a job on the emulator, and reports what its ranks asked of the device."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_adapter.cli.output import format_bytes, print_json, print_section, print_table
from npu_adapter.launch.ranks import REPORT, end_with_launcher, run_ranks
from npu_adapter.patching.catalogue import built_in_patches
from npu_adapter.settings import read_settings


def launch(job: list[str], ranks: int, as_json: bool) -> int:
    # A mistake in a switch is then told once, and not by every rank.
    read_settings(os.environ, [patch.name for patch in built_in_patches()])
    with tempfile.TemporaryDirectory(prefix="npu-adapter-") as folder:
        files = [Path(folder, f"{rank}.json") for rank in range(ranks)]
        failure = run_ranks(job, files, output=sys.stderr if as_json else None)
        reports = [json.loads(file.read_text()) for file in files if file.exists()]
    if as_json:
        print_json({"device": "emulated", "failure": failure, "ranks": reports})
    elif reports:
        _print_report(reports, failure)
    if failure:
        print(f"npu-adapter: {failure}.", file=sys.stderr)
    return int(bool(failure))


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """In a rank of a dry run, write its report when the script ends, however it ends."""
    path, pid = os.environ.pop(REPORT, None), os.getpid()
    rank = int(os.environ["RANK"]) if path else 0
    end_with_launcher()
    try:
        yield
    finally:
        if path and os.getpid() == pid:
            Path(path + ".part").write_text(json.dumps(_usage(rank)))
            os.replace(path + ".part", path)


def _usage(rank: int) -> dict[str, Any]:
    from npu_adapter import emulator
    from npu_adapter.ops.fallback import fallbacks

    used = emulator.usage()
    return {
        "rank": rank,
        "peak_memory_bytes": used.peak_memory,
        "kernel_launches": used.launches.total(),
        "syncs": used.syncs.total(),
        "collectives": {kind: traffic._asdict() for kind, traffic in used.collectives.items()},
        "fused_kernels": {k: n for k, n in sorted(used.launches.items()) if k.startswith("npu_")},
        "ai_cpu": dict(used.ai_cpu),
        "fallbacks": [
            {"operator": operator, "reason": reason, "calls": calls}
            for (operator, reason), calls in fallbacks.items()
        ],
    }


def _print_report(reports: list[dict[str, Any]], failure: str | None) -> None:
    extent = ", up to the failure" if failure else ""
    print(f"\nDry run on EMULATED NPUs{extent}. It shows no speed, and no kernel's workspace.\n")
    print_table(
        [
            (r["rank"], format_bytes(r["peak_memory_bytes"]), r["kernel_launches"], r["syncs"])
            for r in reports
        ],
        ("RANK", "PEAK DEVICE MEMORY", "KERNEL LAUNCHES", "HOST SYNCS"),
    )
    collectives = [
        (kind, r["rank"], traffic["calls"], format_bytes(traffic["bytes"]))
        for r in reports
        for kind, traffic in r["collectives"].items()
    ]
    kernels: Counter[str] = Counter()
    fallbacks: Counter[tuple[str, str]] = Counter()
    on_ai_cpu: Counter[str] = Counter()
    for report in reports:
        on_ai_cpu.update(report["ai_cpu"])
        kernels.update(report["fused_kernels"])
        fallbacks.update({(f["operator"], f["reason"]): f["calls"] for f in report["fallbacks"]})
    print_section("collectives", sorted(collectives), ("COLLECTIVE", "RANK", "CALLS", "BYTES"))
    print_section("fused kernels", list(kernels.items()), ("FUSED KERNEL", "CALLS, ALL RANKS"))
    print_section("operators on the AI CPU", list(on_ai_cpu.items()), ("ON THE AI CPU", "CALLS"))
    rows = [(operator, calls, reason) for (operator, reason), calls in fallbacks.items()]
    print_section("fallbacks", rows, ("PLAIN TORCH INSTEAD OF", "CALLS", "REASON"))
