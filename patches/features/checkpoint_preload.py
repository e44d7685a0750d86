"""Megatron's checkpoint writer stages tensors late and loosely: host tensors are not copied at
all, device tensors go to pinned memory that a forked writer may not see, and the persistent worker
is sent the device tensors themselves. When a writer dies, as it does without psutil, the job hangs.

Here the training process takes one snapshot as the save begins, and a writer that does not report
back fails the save. Retire it with Megatron 0.19, the last release that has this writer.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around, deferred, instead

_FILES = "megatron.core.dist_checkpointing.strategies.filesystem_async:"
_WRITER = f"{_FILES}FileSystemWriterAsync."
_WORKER = "megatron.core.dist_checkpointing.strategies.async_utils:PersistentAsyncCaller."
_WRITE = ["rank", "write_buckets", "global_results_queue"]

_write = instead("npu_adapter.mcore.saving.writer:write_buckets")
_report = instead("npu_adapter.mcore.saving.writer:get_write_results_queue")

PATCH = Patch(
    "checkpoint_preload",
    "Stages a checkpoint as one host snapshot, and fails the save if its writer dies.",
    [
        Target(
            f"{_WRITER}preload_tensors",
            around("npu_adapter.mcore.saving.staging:preload_tensors"),
            parameters=["write_buckets", "non_blocking"],
            until="0.19",
        ),
        Target(
            f"{_WRITER}prepare_write_data",
            around("npu_adapter.mcore.saving.staging:prepare_write_data"),
            parameters=["self", "plan", "planner"],
            until="0.19",
        ),
        Target(
            f"{_WRITER}get_save_function_and_args",
            around("npu_adapter.mcore.saving.staging:get_save_function_and_args"),
            parameters=["self"],
            until="0.19",
        ),
        Target(
            f"{_WRITER}write_preloaded_data_multiproc",
            _write,
            parameters=["transform_list", *_WRITE],
            until="0.12",
        ),
        Target(
            f"{_WRITER}write_preloaded_data_multiproc",
            _write,
            parameters=["transform_list", "use_msc", *_WRITE],
            since="0.13",
            until="0.16",
        ),
        Target(
            f"{_WRITER}write_preloaded_data_multithread",
            _write,
            parameters=["transform_list", "use_msc", *_WRITE],
            since="0.17",
            until="0.19",
        ),
        Target(f"{_FILES}_get_write_results_queue", _report, parameters=[], until="0.16"),
        Target(
            f"{_FILES}get_write_results_queue",
            _report,
            parameters=["mp_mode"],
            since="0.17",
            until="0.19",
        ),
        Target(
            f"{_FILES}_process_memory",
            instead("npu_adapter.mcore.saving.writer:resident_bytes"),
            parameters=[],
            until="0.19",
        ),
        Target(
            f"{_WORKER}async_loop",
            deferred("npu_adapter.mcore.saving.worker:Loop"),
            parameters=["rank", "queue", "preload_q", "comp_q", ...],
            until="0.19",
        ),
        Target(
            f"{_WORKER}schedule_async_call",
            around("npu_adapter.mcore.saving.worker:schedule_async_call"),
            parameters=["self", "async_req"],
            until="0.19",
        ),
        Target(
            f"{_WORKER}is_current_async_call_done",
            around("npu_adapter.mcore.saving.worker:is_current_async_call_done"),
            parameters=["self", "blocking", "no_dist"],
            until="0.19",
        ),
        Target(
            f"{_WORKER}close",
            around("npu_adapter.mcore.saving.worker:close"),
            parameters=["self", ...],
            until="0.19",
        ),
    ],
)
