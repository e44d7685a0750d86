"""While it checks its arguments, Megatron reads the CUDA architecture of device 0. An NPU has
none, and asking would initialise that card on every rank before the rank has chosen its own.

Retire it when Megatron stops choosing features by architecture number.
"""

from typing import Any

from npu_adapter.patch import Patch, Target


def _fixed_architecture(original: Any) -> Any:
    from npu_adapter.translation.cuda_namespace import CAPABILITY

    def get_device_arch_version() -> int:
        return CAPABILITY[0]

    return get_device_arch_version


PATCH = Patch(
    "device_arch",
    "Answers Megatron's question for the GPU architecture without touching a card.",
    [
        Target(
            "megatron.training.utils:get_device_arch_version",
            _fixed_architecture,
            parameters=[],
            until="0.17",
        ),
        Target(
            "megatron.training.utils.common_utils:get_device_arch_version",
            _fixed_architecture,
            parameters=[],
            since="0.18",
        ),
    ],
)
