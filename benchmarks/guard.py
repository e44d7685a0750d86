"""What the kernel guard adds to the first step of Qwen3-8B and Qwen3-30B-A3B, on shapes alone.

Nothing is timed. A kind is checked once, so two layers have the checks of the whole model.
"""

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

MOST_BYTES, MOST_SHARE = 256e6, 0.1


class Meter:
    """Give `launch` to ``shapes.start``. Seconds are those of a roofline."""

    def __init__(self) -> None:
        self.checks = self.launches = self.bytes = 0
        self.seconds = self.other_seconds = 0.0
        self._depth = self._peak = 0

    def launch(self, work: Any) -> None:
        from npu_adapter.emulator.shapes import held_bytes

        if self._depth:
            self.launches += work.launches
            self.seconds += work.seconds
            self._peak = max(self._peak, held_bytes())
        else:
            self.other_seconds += work.seconds

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        from npu_adapter.emulator.shapes import held_bytes
        from npu_adapter.ops import guard

        unseen, checked = guard._unseen, guard.Guarded._checked

        @contextlib.contextmanager
        def counted() -> Iterator[None]:
            self._depth += 1
            with unseen():
                yield
            self._depth -= 1

        def measured(*args: Any) -> Any:
            self.checks, self._peak = self.checks + 1, 0
            result = checked(*args)
            self.bytes = max(self.bytes, self._peak - held_bytes())
            return result

        guard.run_without_values()
        with (
            mock.patch.object(guard, "_unseen", counted),
            mock.patch.object(guard.Guarded, "_checked", measured),
        ):
            yield


def main() -> int:
    os.environ.update(NPU_ADAPTER_EMULATE="1", NPU_ADAPTER_LOG="warning", RANK="0", WORLD_SIZE="1")
    from npu_adapter.emulator import shapes

    # isort: split
    import torch
    from megatron.core import parallel_state
    from megatron.core.transformer.moe.router import TopKRouter

    from benchmarks._jobs import QWEN
    from benchmarks._step import Step
    from npu_adapter import undo
    from npu_adapter.ops import guard
    from npu_adapter.planning.megatron_job import route_evenly

    meter = Meter()
    shapes.start(on_launch=meter.launch)
    undo("step_audit")  # It judges values, and these are only shapes.
    routing = functools.partial(route_evenly, TopKRouter.routing)
    TopKRouter.routing = functools.partialmethod(routing)
    torch.get_device_module("npu").set_device(0)
    torch.distributed.init_process_group("hccl")
    parallel_state.initialize_model_parallel()
    print("| Model | Checks | Launches | MB | ms | Of one micro-batch | Launches later | Holds |")
    print("|---" * 8 + "|")
    holds = True
    for whole in QWEN.values():
        title, step = whole.title, Step(whole.job.on_one_rank())
        guard.verdicts.clear()
        gc.collect()  # Or the last model may be freed in the middle of a check.
        steps = []
        for _ in range(2):
            vars(meter).update(vars(Meter()))
            with meter.watching():
                for phase in (step.zero, step.passes, step.reduce, step.optimizer.step):
                    phase()
            steps.append(vars(meter).copy())
        first, later = steps[0], steps[1]["launches"]
        share = first["seconds"] / whole.matmul_seconds
        is_met = first["bytes"] <= MOST_BYTES and share <= MOST_SHARE and not later
        print(
            f"| {title} | {first['checks']} | {first['launches']} | {first['bytes'] / 1e6:.0f} | "
            f"{first['seconds'] * 1000:.1f} | {share:.1%} | {later} | {'yes' if is_met else 'NO'} |"
        )
        holds &= is_met
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
