"""torchft's stream helpers know CUDA and XPU. On an NPU two of them do nothing, so a step could be
committed before its kernels have run, and the third fails in torch.cuda.

Retire it when they use torch.accelerator.
"""

from npu_adapter.patching import Patch, Target, around, instead

PATCH = Patch(
    "torchft_streams",
    "Makes torchft switch, record and wait for NPU streams.",
    [
        Target(
            "torchft.utils:get_stream_context(stream)",
            around("npu_adapter.mcore.frameworks.torchft:get_stream_context"),
        ),
        Target(
            "torchft.utils:record_event()",
            instead("npu_adapter.mcore.frameworks.torchft:record_event"),
        ),
        Target(
            "torchft.utils:synchronize()",
            instead("npu_adapter.mcore.frameworks.torchft:synchronize"),
        ),
    ],
)
