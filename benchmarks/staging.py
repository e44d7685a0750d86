"""Stages a checkpoint's tensors, side by side with one plain copy of them to the host.

Runs on an NPU where there is one. Otherwise the device is emulated, and the figures show the
adapter's own overhead on host memory, not an NPU's transfer rate.
"""

import argparse
import contextlib
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tests.support.ranks import has_npu

TIME_TARGET = 1.1
# One copy, and the piece that is on its way to the worker.
MEMORY_TARGET = 1.05
MEGABYTE = 2**20


def held_bytes() -> int:
    """Resident memory, and in-memory files, whose pages count nowhere until they are read."""
    from npu_adapter.patches.features.checkpoint_preload.logic import resident_bytes

    files = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "memfd:" in os.readlink(link):
                files[link.stat().st_ino] = link.stat().st_blocks * 512
    return resident_bytes() + sum(files.values())


def extra_memory(work: Callable[[], Any]) -> int:
    """Return how far the memory that this process holds rose above where it began."""
    before = peak = held_bytes()
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, held_bytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    result = work()
    done.set()
    watcher.join()
    peak = max(peak, held_bytes())
    del result
    return peak - before


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def compare(name: str, tensors: list[Any], rounds: int) -> bool:
    from npu_adapter.checkpoint.snapshot import SharedSnapshot, snapshot

    buckets: list[Any] = [("", "", ([], list(enumerate(tensors))))]

    def plain() -> Any:
        return [tensor.to("cpu", copy=True) for tensor in tensors]

    def staged() -> Any:
        return snapshot(buckets)

    def handed_over() -> Any:
        # What pickling for the persistent worker does, in the background.
        return SharedSnapshot(snapshot(buckets)).__reduce__()

    size = sum(tensor.nbytes for tensor in tensors)
    copies, with_worker = extra_memory(staged) / size, extra_memory(handed_over) / size
    pairs = [(seconds(plain), seconds(staged)) for _ in range(rounds)]
    plain_time, staged_time = map(statistics.median, zip(*pairs, strict=True))
    ratio = statistics.median(ours / theirs for theirs, ours in pairs)
    holds = ratio <= TIME_TARGET and max(copies, with_worker) <= MEMORY_TARGET
    print(
        f"| {name} | {plain_time * 1e3:.0f} ms | {staged_time * 1e3:.0f} ms | {ratio:.2f}x "
        f"| {copies:.2f} | {with_worker:.2f} | {'yes' if holds else 'NO'} |",
        flush=True,
    )
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.staging", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024, help="in all (default: 1024)")
    parser.add_argument("--rounds", type=int, default=9, help="to take the median of (default: 9)")
    args = parser.parse_args()
    if args.megabytes < 512 or args.rounds < 1:
        parser.error("give at least 512 megabytes and 1 round")
    on_hardware = has_npu()
    if not on_hardware:
        os.environ.update(NPU_ADAPTER_EMULATE="1", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    import torch

    import npu_adapter  # noqa: F401

    print(f"{args.megabytes} MB on {'an NPU' if on_hardware else 'the emulator (not hardware)'}")
    print(f"Targets: {TIME_TARGET}x the time of a plain copy, and one copy in memory.\n")
    print("| Tensors | Plain copy | Staging | Time | Copies held | With a worker | Holds |")
    print("|---|---|---|---|---|---|---|")
    results = []
    for device, size in [("npu", 64), ("npu", 1), ("cpu", 64)]:
        count = args.megabytes // size
        tensors = [torch.ones(size * MEGABYTE // 4, device=device) for _ in range(count)]
        results.append(compare(f"{count} of {size} MB, on {device}", tensors, args.rounds))
        del tensors
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
