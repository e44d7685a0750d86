"""Loads a checkpoint with and without the check for damaged bytes, and saves over one.

Runs on an NPU where there is one, and otherwise on the emulator. Times are processor time, over all
threads. They leave out the wait for the disk, which the check does not lengthen.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

from tests.support.ranks import has_npu

MEGABYTE = 2**20


def with_and_without(patch: str, work: Callable[[], Any], rounds: int) -> list[float]:
    """Median seconds, of runs that take turns."""
    import npu_adapter

    def seconds(switch: Callable[[str], Any]) -> float:
        switch(patch)
        start = time.process_time()
        work()
        return time.process_time() - start

    pairs = [(seconds(npu_adapter.undo), seconds(npu_adapter.apply)) for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*pairs, strict=True)]


def measure(count: int, size: int, rounds: int) -> None:
    import torch
    from megatron.core.dist_checkpointing import serialization
    from megatron.core.dist_checkpointing.mapping import ShardedTensor

    tensors = {str(number): torch.ones(size // 4, device="npu") for number in range(count)}

    def state() -> dict[str, Any]:
        return {key: ShardedTensor.from_rank_offsets(key, data) for key, data in tensors.items()}

    with tempfile.TemporaryDirectory() as folder:
        saves = with_and_without(
            "checkpoint_save", lambda: serialization.save(state(), folder), rounds
        )
        loads = with_and_without(
            "checkpoint_load", lambda: serialization.load(state(), folder), rounds
        )
    cells = [f"{off:.2f} s | {on:.2f} s | {on / off:.2f}x" for off, on in (loads, saves)]
    print(f"| {count} of {size // 1024} KB | {' | '.join(cells)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.integrity", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=512, help="in all (default: 512)")
    parser.add_argument("--rounds", type=int, default=5, help="to take the median of (default: 5)")
    args = parser.parse_args()
    if args.megabytes < 32 or args.rounds < 1:
        parser.error("give at least 32 megabytes and 1 round")
    on_hardware = has_npu()
    if not on_hardware:
        os.environ.update(NPU_ADAPTER_EMULATE="1", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    import torch.distributed as dist

    import npu_adapter  # noqa: F401

    warnings.simplefilter("ignore")
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    print(f"{args.megabytes} MB on {'an NPU' if on_hardware else 'the emulator (not hardware)'}\n")
    print("| Tensors | Load | Checked | Time | Save in place | Save beside | Time |")
    print("|---|---|---|---|---|---|---|")
    for size in (32 * MEGABYTE, MEGABYTE // 2):
        measure(args.megabytes * MEGABYTE // size, size, args.rounds)
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(main())
