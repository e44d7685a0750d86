"""Runs the checks and keeps the report. Another process uses the device, so no crash loses it."""

from __future__ import annotations

import contextlib
import json
import os
import platform
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_adapter.acceptance.definition import Check
from npu_adapter.acceptance.peers import Peers
from npu_adapter.acceptance.supervisor import START_SECONDS, Supervisor, select
from npu_adapter.doctor import inventory
from npu_adapter.doctor.redaction import redacted
from npu_adapter.errors import AdapterError
from npu_adapter.launch import environment
from npu_adapter.patching.releases import read_megatron

_EMULATED = "EMULATED on host memory. This says nothing about Ascend hardware."


@contextlib.contextmanager
def checked(
    path: Path, only: str | None, seconds: float, emulate: bool
) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield the report and this process's rank. No rank leaves until all have left the block."""
    # A resume can be exact only if sums are taken in one order.
    environ = environment.for_job(emulate, HCCL_DETERMINISTIC="true")
    peers = Peers(seconds + START_SECONDS)
    supervisor = Supervisor(environ, peers, seconds)
    try:
        with _scratch_folder(path, peers) as folder, contextlib.closing(supervisor):
            report = _run(supervisor, peers, only, folder, path)
            yield report, peers.rank
            if not report["stopped"]:
                peers.part()
    except KeyboardInterrupt:
        raise AdapterError("interrupted.") from None
    except AdapterError as error:
        raise AdapterError(redacted(str(error), environ)) from None


@contextlib.contextmanager
def _scratch_folder(report: Path, peers: Peers) -> Iterator[Path]:
    """It lies beside the report, where the user can choose a place that all nodes share."""
    with contextlib.ExitStack() as stack:
        folder = problem = None
        if not peers.rank:
            try:
                if report.exists() and not report.is_file():
                    raise OSError(0, "it is not a plain file")
                scratch = tempfile.TemporaryDirectory(
                    prefix=".npu-adapter-", dir=report.resolve().parent, ignore_cleanup_errors=True
                )
                folder = stack.enter_context(scratch)
            except OSError as error:
                problem = f"cannot write {str(report)!r}: {error.strerror}. Give another --report."
        folder, problem = peers.exchange([folder, problem])[0]
        if problem:
            raise AdapterError(problem)
        if not all(peers.exchange(os.path.isdir(folder))):
            raise AdapterError(
                "the nodes do not share the report's folder, as the checkpoint needs. Give a "
                "--report on a shared file system, or check each node by itself."
            )
        yield Path(folder)


def _run(
    supervisor: Supervisor, peers: Peers, only: str | None, folder: Path, path: Path
) -> dict[str, Any]:
    ranks = supervisor.start()
    checks = select([Check(**fields) for fields in ranks[0]["checks"]], only)
    copies = inventory.megatron_copies()
    if any(check.name.startswith("training.") for check in checks) and not copies:
        raise AdapterError(
            "no Megatron is on the path. Install megatron-core, or leave out training with "
            "--only kernels,attention,generators,collectives,timings,probes."
        )
    facts = {**_describe(ranks, copies), "only": only}
    entries: list[dict[str, Any]] = []

    def show(text: str, end: str = "\n") -> None:
        if not peers.rank:
            print(text, end=end, file=sys.stderr, flush=True)

    def record(stopped: str | None) -> dict[str, Any]:
        statuses = {entry["status"] for entry in entries}
        unproven = stopped or statuses <= {"skipped", "untimed"}
        result = "failed" if "failed" in statuses else "incomplete" if unproven else "passed"
        left = [check.name for check in checks[len(entries) :]]
        content = {"result": result, **facts, "stopped": stopped, "not_run": left}
        report = redacted({**content, "checks": entries}, os.environ)
        if not peers.rank:
            (folder / "report").write_text(json.dumps(report, indent=2) + "\n")
            (folder / "report").replace(path.resolve())
        return report

    show(f"Device: {facts['device']}")
    try:
        for number, check in enumerate(checks, 1):
            record(f"the command was killed during {check.name}")
            show(f"[{number:2}/{len(checks)}] {check.name:32}", end=" ")
            entries.append(supervisor.run(check, str(folder)))
            show(entries[-1]["status"].replace("failed", "FAILED"))
    except (KeyboardInterrupt, AdapterError) as error:
        show("stopped")
        return record(str(error) or "the command was interrupted")
    return record(None)


def _describe(ranks: list[dict[str, Any]], copies: list[Path]) -> dict[str, Any]:
    emulated = any(rank["emulated"] for rank in ranks)
    chips = ", ".join(f"{n} x {chip}" for chip, n in Counter(r["chip"] for r in ranks).items())
    return {
        "device": _EMULATED if emulated else chips,
        "emulated": emulated,
        "ranks": len(ranks),
        "versions": {
            **inventory.versions(),
            "machine": platform.machine(),
            "megatron": read_megatron(copies[0]).version if copies else None,
        },
        "patches_off": ranks[0]["off"],
    }
