"""Megatron's layers on the NPU's kernels."""
