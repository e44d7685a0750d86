"""From 0.20, Megatron imports the writer, the queue and the persistent worker of an asynchronous
save from nvidia-resiliency-ext, in the middle of its functions. Those three modules get the
adapter's, which write with torch's own writer. `checkpoint_async` tells Megatron to use them.

Retire it when nvidia-resiliency-ext runs on other accelerators.
"""

from npu_adapter.mcore.options.conditions import since
from npu_adapter.mcore.options.declarations import SpeedOnly
from npu_adapter.patching import Patch, StandIn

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
    options=[
        # It stays on, for what Megatron itself skips with it.
        SpeedOnly(
            "ckpt_assume_constant_structure",
            "later saves skip Megatron's validation, but each save plans its files anew and each "
            "load reads the metadata",
            becomes=True,
            only_if=since("0.20"),
        )
    ],
    feature=["npu_adapter.mcore.saving.async_writer:save_state_dict_async_finalize"],
)
