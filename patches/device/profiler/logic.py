"""torch_npu's profiler and allocator trace, under the flags of Megatron's trainer."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from typing import Any

import torch
import torch_npu

from npu_adapter.errors import UnsupportedError
from npu_adapter.log import logger
from npu_adapter.patching import Original, bind, swapped
from npu_adapter.translation.cuda_namespace import cuda

_SWITCHES = ("profile", "use_nsys_profiler", "use_pytorch_profiler")
_HISTORY_ENTRIES = 100_000  # As in Megatron.

_window: Window | None = None


class Window:
    """Profiles the steps from `profile_step_start` up to `profile_step_end`, counted from 0.

    The steps are the job's, so a resumed job profiles those that it still has before it.
    """

    def __init__(self, settings: Any, args: Any, rank: int) -> None:
        self._settings, self._args, self._rank = settings, args, rank
        self._start, self._end = settings.profile_step_start, settings.profile_step_end
        self._beside = os.path.join(getattr(args, "tensorboard_dir", None) or "logs", "..")
        self._folder = os.path.abspath(
            getattr(args, "profile_save_path", None) or f"{self._beside}/torch_profile"
        )
        self._profiler: Any = None
        self._observer: Any = None
        self._step = 0
        self._has_recorded = False

    def before_step(self, step: int) -> None:
        if step >= self._end:
            self.close()
            return
        if self._profiler is None:
            self._profiler, self._step = self._build(step), step
            self._profiler.start()
        # Megatron can skip iterations.
        for _ in range(step - self._step):
            self._profiler.step()
        self._step = step
        if step >= self._start and not self._has_recorded:
            self._has_recorded = True
            _show_ranges(True)
            if getattr(self._settings, "pytorch_profiler_collect_chakra", False):
                self._observe()

    def after_step(self) -> None:
        if self._profiler is not None and self._step + 1 >= self._end:
            self._profiler.step()  # It writes the trace as it leaves its last step.
            self.close()

    def close(self) -> None:
        if self._profiler is None:
            return
        profiler, self._profiler = self._profiler, None
        if self._observer is not None:
            self._observer.unregister_callback()
        profiler.stop()
        if self._has_recorded:
            _show_ranges(False)
            logger.warning("the profile of rank %d is in %s", self._rank, self._folder)

    def warn_if_empty(self) -> None:
        if not self._has_recorded:
            logger.warning(
                "--profile recorded nothing: this run had no step from --profile-step-start %d "
                "up to --profile-step-end %d.",
                self._start,
                self._end,
            )

    def _build(self, step: int) -> Any:
        first = max(self._start, step)
        warmup = min(first - step, 1)
        level = getattr(self._args, "profile_level", "level1").capitalize()
        metrics = "AiCoreNone" if level == "Level0" else "PipeUtilization"
        shapes = ("record_shapes", "pytorch_profiler_collect_shapes")
        return torch_npu.profiler.profile(
            activities=[
                torch_npu.profiler.ProfilerActivity.CPU,
                torch_npu.profiler.ProfilerActivity.NPU,
            ],
            # By keyword: the order is not that of torch's schedule.
            schedule=torch_npu.profiler.schedule(
                wait=0,
                warmup=warmup,
                active=self._end - first,
                repeat=1,
                skip_first=first - step - warmup,
            ),
            on_trace_ready=self._trace_handler(),
            record_shapes=any(getattr(self._settings, name, False) for name in shapes),
            profile_memory=getattr(self._args, "profile_with_memory", False),
            with_stack=getattr(self._settings, "pytorch_profiler_collect_callstack", False),
            experimental_config=torch_npu.profiler._ExperimentalConfig(
                profiler_level=getattr(torch_npu.profiler.ProfilerLevel, level),
                aic_metrics=getattr(torch_npu.profiler.AiCMetrics, metrics),
                mstx=True,
            ),
        )

    def _trace_handler(self) -> Callable[[Any], None]:
        # Parsed beside the job: the other ranks would wait in a collective meanwhile.
        parse = torch_npu.profiler.tensorboard_trace_handler(
            self._folder, worker_name=f"rank{self._rank}", async_mode=True
        )

        def handle(profiler: Any) -> None:
            # torch_npu's parser sets the whole process's start method to fork.
            method = multiprocessing.get_start_method(allow_none=True)
            try:
                parse(profiler)
            finally:
                multiprocessing.set_start_method(method, force=True)

        return handle

    def _observe(self) -> None:
        folder = os.path.abspath(f"{self._beside}/chakra")
        os.makedirs(folder, exist_ok=True)
        self._observer = torch.profiler.ExecutionTraceObserver()
        self._observer.register_callback(f"{folder}/rank-{self._rank}.json.gz")
        self._observer.start()


def check_arguments(args: Any) -> None:
    if not getattr(args, "profile", False):
        return
    if not 0 <= args.profile_step_start < args.profile_step_end:
        raise UnsupportedError(
            f"--profile has no steps to record: --profile-step-end ({args.profile_step_end}) must "
            f"be above --profile-step-start ({args.profile_step_start}), which counts from 0."
        )
    if args.profile_ranks == [-1]:  # MindSpeed's word for all.
        args.profile_ranks = list(range(args.world_size))
    if args.profile_ranks and not set(args.profile_ranks) & set(range(args.world_size)):
        raise UnsupportedError(
            f"--profile-ranks {args.profile_ranks} names none of the {args.world_size} ranks."
        )


def train(original: Original, *args: Any, **kwargs: Any) -> Any:
    global _window
    settings, arguments = _settings()
    switches = [name for name in _SWITCHES if getattr(settings, name, False)]
    # On the command line, --use-pytorch-profiler only chooses the profiler.
    if not (arguments.profile if settings is arguments else switches):
        return original(*args, **kwargs)
    rank = torch.distributed.get_rank()
    if _is_chosen(settings, rank):
        _window = Window(settings, arguments, rank)
    try:
        with swapped(settings, **dict.fromkeys(switches, False)):
            return original(*args, **kwargs)
    finally:
        window, _window = _window, None
        if window is not None:
            window.close()
            window.warn_if_empty()


def train_step(original: Original, *args: Any, **kwargs: Any) -> Any:
    if _window is None:
        return original(*args, **kwargs)
    # Older trainers pass no iteration, and newer ones leave the arguments' at the first step.
    step = bind(original, args, kwargs).arguments.get("iteration")
    _window.before_step(_settings()[1].curr_iteration if step is None else step)
    result = original(*args, **kwargs)
    _window.after_step()
    return result


def setup_model_and_optimizer(original: Original, *args: Any, **kwargs: Any) -> Any:
    settings, _ = _settings()
    if getattr(settings, "record_memory_history", False):
        rank = torch.distributed.get_rank()
        # Up to 0.19 it is the last rank that writes the snapshot.
        if _is_chosen(settings, rank) or rank == torch.distributed.get_world_size() - 1:
            record_memory_history(settings.memory_snapshot_path, rank)
    return original(*args, **kwargs)


def record_memory_history(path: str, rank: int) -> None:
    """Start the allocator's trace, and save it should the device run out of memory."""
    stem, extension = os.path.splitext(path)
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)

    def save(*_: int) -> None:
        cuda.memory._dump_snapshot(f"{stem}_oom_rank_{rank}{extension}")

    torch_npu.npu.memory._record_memory_history(
        "all", context="all", stacks="python", max_entries=_HISTORY_ENTRIES
    )
    torch_npu._C._npu_attach_out_of_memory_observer(save)


def _settings() -> tuple[Any, Any]:
    """Where the trainer reads its profiling options, and the parsed arguments."""
    from megatron.training import global_vars

    args = global_vars.get_args()
    if hasattr(global_vars, "get_run_config"):
        return global_vars.get_run_config().profiling, args
    return args, args


def _is_chosen(settings: Any, rank: int) -> bool:
    return not settings.profile_ranks or rank in settings.profile_ranks


def _show_ranges(enabled: bool) -> None:
    from megatron.core import utils

    if hasattr(utils, "configure_nvtx_profiling"):
        utils.configure_nvtx_profiling(enabled)
