"""Megatron's checkpoint writer stages tensors late and loosely: host tensors are not copied at
all, device tensors go to pinned memory that a forked writer may not see, and the persistent worker
is sent the device tensors themselves. When a writer dies, as it does without psutil, the job hangs.

Here the training process takes one snapshot as the save begins, and a writer that does not report
back fails the save. Retire it with Megatron 0.19, the last release that has this writer.
"""

import functools
from typing import Any

from npu_adapter.patch import Patch, Target, deferred
from npu_adapter.resume.glue import around, instead

_FILES = "megatron.core.dist_checkpointing.strategies.filesystem_async:"
_WRITER = f"{_FILES}FileSystemWriterAsync."
_WORKER = "megatron.core.dist_checkpointing.strategies.async_utils:PersistentAsyncCaller."


def _snapshot(original: Any) -> Any:
    from npu_adapter.resume.staging import snapshot

    @functools.wraps(original)
    def preload_tensors(write_buckets: Any, non_blocking: bool = True) -> Any:
        return snapshot(write_buckets)

    return preload_tensors


def _report(original: Any) -> Any:
    from npu_adapter.resume.writer import Report

    return lambda mp_mode=None: Report()


def _target(
    path: str, wrap: Any, parameters: Any, since: str = "0.12", until: str = "0.19"
) -> Target:
    return Target(path, wrap, parameters=parameters, since=since, until=until)


_WRITE = ["rank", "write_buckets", "global_results_queue"]
_WRITE_ANYWHERE = ["transform_list", "use_msc", *_WRITE]

PATCH = Patch(
    "checkpoint_preload",
    "Stages a checkpoint as one host snapshot, and fails the save if its writer dies.",
    [
        _target(f"{_WRITER}preload_tensors", _snapshot, ["write_buckets", "non_blocking"]),
        *(
            _target(_WRITER + name, around(f"staging.{name}"), parameters)
            for name, parameters in [
                ("prepare_write_data", ["self", "plan", "planner"]),
                ("get_save_function_and_args", ["self"]),
            ]
        ),
        *(
            _target(
                f"{_WRITER}write_preloaded_data_{name}",
                instead("writer.write_buckets"),
                parameters,
                since,
                until,
            )
            for name, parameters, since, until in [
                ("multiproc", ["transform_list", *_WRITE], "0.12", "0.12"),
                ("multiproc", _WRITE_ANYWHERE, "0.13", "0.16"),
                ("multithread", _WRITE_ANYWHERE, "0.17", "0.19"),
            ]
        ),
        _target(f"{_FILES}_get_write_results_queue", _report, [], until="0.16"),
        _target(f"{_FILES}get_write_results_queue", _report, ["mp_mode"], since="0.17"),
        _target(f"{_FILES}_process_memory", instead("writer.resident_bytes"), []),
        _target(
            f"{_WORKER}async_loop",
            deferred("npu_adapter.resume.worker:Loop"),
            ["rank", "queue", "preload_q", "comp_q", ...],
        ),
        *(
            _target(_WORKER + name, around(f"worker.{name}"), parameters)
            for name, parameters in [
                ("schedule_async_call", ["self", "async_req"]),
                ("is_current_async_call_done", ["self", "blocking", "no_dist"]),
                ("close", ["self", ...]),
            ]
        ),
    ],
)
