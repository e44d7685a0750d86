"""Saves asynchronously, and moves state between PyTorch's sharded tensors and Megatron's."""

from npu_adapter.checkpoint.async_calls import AsyncCallsQueue
from npu_adapter.checkpoint.conversion import from_megatron, to_megatron
from npu_adapter.checkpoint.gathering import to_cpu

__all__ = ["AsyncCallsQueue", "from_megatron", "to_cpu", "to_megatron"]
