"""Megatron's loss makes an fp32 copy of the logits and passes over it six times. It also assigns
through boolean masks, for which an NPU's host waits. Here it works in blocks of rows, moves half
the bytes, and leaves the logits as they were.

Retire it when torch_npu has a vocabulary-parallel loss that is as accurate.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

_in_blocks = around(f"{__name__}.logic:in_blocks")
_LOSS = ["vocab_parallel_logits", "target", ...]

PATCH = Patch(
    "cross_entropy",
    "Computes the loss in blocks of rows, without an fp32 copy of the logits.",
    [
        *(
            Target(f"megatron.core.{path}", _in_blocks, parameters=_LOSS, until="0.20")
            for path in (
                "tensor_parallel.cross_entropy:vocab_parallel_cross_entropy",
                "fusions.fused_cross_entropy:fused_vocab_parallel_cross_entropy",
            )
        ),
        *(
            Target(f"megatron.core.ops.loss.{path}", _in_blocks, parameters=_LOSS, since="0.21")
            for path in (
                "cross_entropy:vocab_parallel_cross_entropy",
                "fused_cross_entropy:fused_vocab_parallel_cross_entropy",
            )
        ),
    ],
    feature=["npu_adapter.ops.cross_entropy:cross_entropy"],
)
