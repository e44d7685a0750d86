"""The signal handler picks its device by backend name, and raises a bare RuntimeError for HCCL,
so ``--exit-signal-handler`` would end the run at its first step.

Retire it when Megatron asks the process group for its device.
"""

from typing import Any

from npu_adapter.patching import Original, Patch, Target, around

PATCH = Patch(
    "device_lookup",
    "Gives the signal handler the NPU as its device under HCCL.",
    [
        Target(
            "megatron.training.dist_signal_handler:get_device(local_rank)",
            around(f"{__name__}:get_device"),
        )
    ],
)


def get_device(original: Original, local_rank: int | None = None) -> Any:
    import torch

    # The config also covers a group made with no backend named, or with one per device.
    if "npu:hccl" not in torch.distributed.get_backend_config():
        return original(local_rank)
    return torch.device("npu" if local_rank is None else f"npu:{local_rank}")
