"""Megatron's loss makes an fp32 copy of the logits and passes over it six times. It also assigns
through boolean masks, for which an NPU's host waits. Here it works in blocks of rows, moves at
most half the bytes, and leaves the logits as they were.

Retire it when torch_npu has a vocabulary-parallel loss that is as accurate.
"""

from npu_adapter.patching import Patch, Target, around

_in_blocks = around(f"{__name__}.logic:in_blocks")

PATCH = Patch(
    "cross_entropy",
    "Computes the loss in blocks of rows, without an fp32 copy of the logits.",
    [
        Target(
            "<cross_entropy>:vocab_parallel_cross_entropy(vocab_parallel_logits, target, ...)",
            _in_blocks,
        ),
        Target(
            "<fused_cross_entropy>:"
            "fused_vocab_parallel_cross_entropy(vocab_parallel_logits, target, ...)",
            _in_blocks,
        ),
    ],
    operators=["npu_fused_cross_entropy_loss_with_max_sum"],
)
