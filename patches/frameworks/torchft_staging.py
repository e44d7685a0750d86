"""Before torchft serves state to a healing replica it copies CUDA and XPU tensors to the host. NPU
tensors would be read by a server thread that has chosen no card, and would name the sender's card
when they arrive.

Retire it when torchft stages the tensors of any accelerator.
"""

from npu_adapter.patching import Patch, Target, around

PATCH = Patch(
    "torchft_staging",
    "Copies NPU tensors to the host before torchft sends them to a healing replica.",
    [
        Target(
            "torchft.checkpointing.http_transport:_to_cpu(values, pin_memory)",
            around("npu_adapter.mcore.frameworks.torchft:to_cpu"),
        )
    ],
)
