"""Before torchft serves state to a healing replica it copies CUDA and XPU tensors to the host. NPU
tensors would be read by a server thread that has chosen no card, and would name the sender's card
when they arrive.

Retire it when torchft stages the tensors of any accelerator.
"""

from typing import Any

from npu_adapter.patch import Patch, Target


def _staging(original: Any) -> Any:
    def _to_cpu(values: list[Any], pin_memory: bool) -> list[Any]:
        import torch
        import torch_npu

        on_npu = [isinstance(v, torch.Tensor) and v.device.type == "npu" for v in values]
        if any(on_npu):
            # The copies run on the transport's stream, which does not wait for the optimizer's.
            torch_npu.npu.synchronize()
        staged = [v.cpu() if moved else v for v, moved in zip(values, on_npu, strict=True)]
        return original(staged, pin_memory)

    return _to_cpu


PATCH = Patch(
    "torchft_staging",
    "Copies NPU tensors to the host before torchft serves them to a healing replica.",
    [
        Target(
            "torchft.checkpointing.http_transport:_to_cpu",
            _staging,
            parameters=["values", "pin_memory"],
        )
    ],
)
