"""Moves state between PyTorch's sharded tensors and Megatron's distributed checkpoints."""

from npu_adapter.checkpoint.conversion import from_megatron, to_megatron
from npu_adapter.checkpoint.gathering import to_cpu

__all__ = ["from_megatron", "to_cpu", "to_megatron"]
