"""Megatron's checkpoint writer stages tensors late and loosely: host tensors are not copied at
all, device tensors go to pinned memory that a forked writer may not see, and the persistent worker
is sent the device tensors themselves. When a writer dies, as it does without psutil, the job hangs.

Here the training process takes one snapshot as the save begins, and a writer that does not report
back fails the save. Retire it with Megatron 0.19, the last release that has this writer.
"""

from npu_adapter.patching import Patch, Target, around, instead

_FILES = "megatron.core.dist_checkpointing.strategies.filesystem_async:"
_WRITER = f"{_FILES}FileSystemWriterAsync."

_report = instead(f"{__name__}.logic:get_write_results_queue")

PATCH = Patch(
    "checkpoint_preload",
    "Stages a checkpoint as one host snapshot, and fails the save if its writer dies.",
    [
        Target(
            f"{_WRITER}preload_tensors(write_buckets, non_blocking)",
            around(f"{__name__}.logic:preload_tensors"),
        ),
        Target(
            f"{_WRITER}prepare_write_data(self, plan, planner)",
            around(f"{__name__}.logic:prepare_write_data"),
        ),
        Target(
            f"{_WRITER}get_save_function_and_args(self)",
            around(f"{__name__}.logic:get_save_function_and_args"),
        ),
        Target(f"{_FILES}_get_write_results_queue()", _report, until="0.16"),
        Target(f"{_FILES}get_write_results_queue(mp_mode)", _report, since="0.17"),
        Target(f"{_FILES}_process_memory()", instead(f"{__name__}.logic:resident_bytes")),
        Target(
            "megatron.core.dist_checkpointing.strategies.async_utils:PersistentAsyncCaller",
            instead("npu_adapter.mcore.saving.async_calls:PersistentAsyncCaller"),
        ),
    ],
    until="0.19",
)
