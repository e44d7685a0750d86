"""``torch_npu.profiler`` on torch's own. The trace lies where a card's does, without kernels."""

from __future__ import annotations

import enum
import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .npu import _mstx

__all__ = [
    "AiCMetrics",
    "ProfilerActivity",
    "ProfilerLevel",
    "_ExperimentalConfig",
    "profile",
    "schedule",
    "tensorboard_trace_handler",
]


class ProfilerActivity(enum.Enum):
    CPU = 0
    NPU = 1


class ProfilerLevel:
    Level0, Level1, Level2, Level_none = "Level0", "Level1", "Level2", "Level_none"


class AiCMetrics:
    AiCoreNone, PipeUtilization = "ACL_AICORE_NONE", "ACL_AICORE_PIPE_UTILIZATION"


class _ExperimentalConfig:
    def __init__(
        self,
        profiler_level: str = ProfilerLevel.Level0,
        aic_metrics: str = AiCMetrics.PipeUtilization,
        l2_cache: bool = False,
        msprof_tx: bool = False,
        mstx: bool = False,
        data_simplification: bool = True,
    ) -> None:
        self._shows_ranges = mstx or msprof_tx


def schedule(
    wait: int, active: int, warmup: int = 0, repeat: int = 0, skip_first: int = 0
) -> Callable[[int], Any]:
    """The order of the arguments is not torch's."""
    return torch.profiler.schedule(
        wait=wait, warmup=warmup, active=active, repeat=repeat, skip_first=skip_first
    )


def tensorboard_trace_handler(
    dir_name: str | None = None,
    worker_name: str | None = None,
    analyse_flag: bool = True,
    async_mode: bool = False,
) -> Callable[[profile], None]:
    def write(profiler: profile) -> None:
        # As the wheel's profiler/analysis/_npu_profiler.py does.
        multiprocessing.set_start_method("fork", force=True)
        worker = f"{worker_name or socket.gethostname()}_{os.getpid()}"
        run = f"{worker}_{time.strftime('%Y%m%d%H%M%S')}000_ascend_pt"
        folder = os.path.join(dir_name or ".", run, "ASCEND_PROFILER_OUTPUT")
        os.makedirs(folder, exist_ok=True)
        profiler.export_chrome_trace(os.path.join(folder, "trace_view.json"))

    return write


class profile:
    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], Any] | None = None,
        on_trace_ready: Callable[[profile], Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: _ExperimentalConfig | None = None,
    ) -> None:
        self._shows_ranges = experimental_config is not None and experimental_config._shows_ranges
        self._host = torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU],
            schedule=schedule,
            on_trace_ready=on_trace_ready and (lambda _: on_trace_ready(self)),
            record_shapes=record_shapes,
            profile_memory=profile_memory,
            with_stack=with_stack,
        )

    def __enter__(self) -> profile:
        self.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def start(self) -> None:
        _mstx.are_shown = self._shows_ranges
        self._host.start()

    def step(self) -> None:
        self._host.step()

    def stop(self) -> None:
        _mstx.are_shown = False
        self._host.stop()

    def export_chrome_trace(self, output_path: str) -> None:
        self._host.export_chrome_trace(output_path)
