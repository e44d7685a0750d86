"""From 0.20, Megatron imports the writer, the queue and the persistent worker of an asynchronous
save from nvidia-resiliency-ext, in the middle of its functions. Those three modules get the
adapter's, which write with torch's own writer. `checkpoint_async` tells Megatron to use them.

Retire it when nvidia-resiliency-ext runs on other accelerators.
"""

from npu_adapter.patching.patch import Patch, StandIn

PATCH = Patch(
    "checkpoint_writer",
    "Supplies the asynchronous writer that Megatron lacks from 0.20.",
    stand_ins=[
        StandIn(
            "nvidia_resiliency_ext",
            f"{__name__}.logic:build",
            seen_by=[
                "megatron.core.dist_checkpointing.strategies.torch",
                "megatron.training.async_utils",
                "megatron.training.checkpointing",
            ],
        )
    ],
    feature=["npu_adapter.mcore.saving.async_writer:save_state_dict_async_finalize"],
)
