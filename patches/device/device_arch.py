"""While it checks its arguments, Megatron reads the CUDA architecture of device 0. An NPU has
none, and asking would initialise that card on every rank before the rank has chosen its own.

Retire it when Megatron stops choosing features by architecture number.
"""

from npu_adapter.patching import Patch, Target, instead

PATCH = Patch(
    "device_arch",
    "Answers Megatron's query for the GPU architecture without touching a card.",
    [
        Target("<get_device_arch_version>()", instead(f"{__name__}:get_device_arch_version")),
    ],
)


def get_device_arch_version() -> int:
    from npu_adapter.translation.cuda_namespace import CAPABILITY

    return CAPABILITY[0]
