"""The signal handler picks its device by backend name, and raises a bare RuntimeError for HCCL,
so ``--exit-signal-handler`` would end the run at its first step.

Retire it when Megatron asks the process group for its device.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

PATCH = Patch(
    "device_lookup",
    "Gives the signal handler the NPU as its device under HCCL.",
    [
        Target(
            "megatron.training.dist_signal_handler:get_device(local_rank)",
            around("npu_adapter.mcore.devices:get_device"),
        )
    ],
)
