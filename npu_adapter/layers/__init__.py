"""Megatron modules built on `npu_adapter.ops`."""
