"""``npu-adapter check``. The device is used by another process, so no crash loses the report."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import platform
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_adapter.acceptance.definition import Check
from npu_adapter.acceptance.peers import Peers
from npu_adapter.acceptance.supervisor import START_SECONDS, Supervisor, select
from npu_adapter.cli.output import add_json_option, print_json, print_table, printable
from npu_adapter.cli.redaction import redacted
from npu_adapter.doctor import inventory
from npu_adapter.errors import AdapterError
from npu_adapter.patching.catalogue import built_in_patches
from npu_adapter.patching.releases import read_megatron
from npu_adapter.settings import read_settings
from npu_adapter.version import __version__

_EMULATED = "EMULATED on host memory. This says nothing about Ascend hardware."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report",
        type=Path,
        default=Path("npu-adapter-check.json"),
        metavar="FILE",
        help="where to write the report (default: %(default)s)",
    )
    parser.add_argument(
        "--only", metavar="NAMES", help="checks, groups or patches, such as rope,training.step"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="after which one check counts as hung (default: %(default)s)",
    )
    parser.add_argument("--emulate", action="store_true", help="try the command on the emulator")
    add_json_option(parser)


def execute(args: argparse.Namespace) -> int:
    if not 0 < args.timeout < math.inf:
        raise AdapterError(f"--timeout {args.timeout:g}: give a positive number of seconds.")
    environ = _workers_environment(args.emulate)
    peers = Peers(args.timeout + START_SECONDS)
    supervisor = Supervisor(environ, peers, args.timeout)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _scratch_folder(args.report, peers) as folder, contextlib.ExitStack() as stack:
            stack.callback(supervisor.stop)
            report = _run(args, supervisor, peers, folder, environ)
            if not peers.rank:
                print_json(report) if args.json else _print_report(report, args.report)
                sys.stdout.flush()
            if not report["stopped"]:
                peers.part()
    except KeyboardInterrupt:
        raise AdapterError("interrupted.") from None
    except AdapterError as error:
        raise AdapterError(redacted(str(error), environ)) from None
    return {"passed": 0, "failed": 1, "incomplete": 2}[report["result"]]


def _workers_environment(emulate: bool) -> dict[str, str]:
    # A resume can be exact only if sums are taken in one order.
    environ = {"HCCL_DETERMINISTIC": "true", **os.environ}
    if emulate:
        environ["NPU_ADAPTER_EMULATE"] = "1"
    if read_settings(environ, [patch.name for patch in built_in_patches()]).emulate:
        environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    return environ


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
    args: argparse.Namespace,
    supervisor: Supervisor,
    peers: Peers,
    folder: Path,
    environ: dict[str, str],
) -> dict[str, Any]:
    ranks = supervisor.start()
    checks = select([Check(**fields) for fields in ranks[0]["checks"]], args.only)
    if any(check.name.startswith("training.") for check in checks):
        _require_megatron()
    facts = {**_describe(ranks), "only": args.only}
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
        report = redacted({**content, "checks": entries}, environ)
        if not peers.rank:
            (folder / "report").write_text(json.dumps(report, indent=2) + "\n")
            (folder / "report").replace(args.report.resolve())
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


def _require_megatron() -> None:
    if not inventory.megatron_copies():
        raise AdapterError(
            "no Megatron is on the path. Install megatron-core, or leave out training with "
            "--only kernels,attention,generators,collectives,timings,probes."
        )


def _describe(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    emulated = any(rank["emulated"] for rank in ranks)
    chips = ", ".join(f"{n} x {chip}" for chip, n in Counter(r["chip"] for r in ranks).items())
    copies = inventory.megatron_copies()
    return {
        "device": _EMULATED if emulated else chips,
        "emulated": emulated,
        "ranks": len(ranks),
        "versions": {
            "npu_adapter": __version__,
            "python": platform.python_version(),
            "machine": platform.machine(),
            "torch": inventory.installed_version("torch"),
            "torch_npu": inventory.installed_version("torch_npu"),
            "cann": inventory.cann_version(),
            "driver": inventory.driver_version(),
            "megatron": read_megatron(copies[0]).version if copies else None,
        },
        "patches_off": ranks[0]["off"],
    }


def _print_timings(entries: list[dict[str, Any]]) -> None:
    rows = []
    for entry in entries:
        if "kernel_ms" in entry:
            times = (f"{entry[route]:.3f}" for route in ("kernel_ms", "replaced_ms"))
            rows.append((entry["status"], *times, f"{entry['claim']}. {entry.get('cure', '')}"))
        elif entry["status"] == "untimed" and entry["outcome"] != "right":
            rows.append(("untimed", "", "", f"{entry['claim']}: {entry['detail']}"))
    if rows:
        print("\nEach kernel against the route that it replaces, in milliseconds on rank 0.")
        print_table(rows, ("", "Kernel", "Replaced", ""))


def _print_report(report: dict[str, Any], path: Path) -> None:
    entries = report["checks"]
    _print_timings(entries)
    if probes := [entry for entry in entries if entry["status"] in ("yes", "no")]:
        print("\nFor information. The adapter relies on none of these.")
        print_table((f"  {entry['status']}", entry["claim"]) for entry in probes)
    rows = [("SKIPPED", f"{e['name']}: {e['detail']}") for e in entries if e["status"] == "skipped"]
    for entry in (entry for entry in entries if entry["status"] == "failed"):
        where = f" (ranks {entry['ranks']})" if report["ranks"] > 1 else ""
        rows += [
            ("FAILED", f"{entry['name']}: {entry['claim']}"),
            ("  found", entry["detail"] + where),
            ("  cure", entry["cure"]),
        ]
    if report["stopped"]:
        rows.append(("STOPPED", f"{report['stopped']}. Not run: {len(report['not_run'])}."))
    if rows:
        print()
        print_table(rows)
    counts = Counter(entry["status"] for entry in entries)
    print(
        f"\nPassed: {counts['passed']}. Failed: {counts['failed']}. Skipped: {counts['skipped']}."
    )
    print(f"Device: {report['device']}")
    print(f"The report is in {printable(str(path))}.")
