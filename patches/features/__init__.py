"""What Megatron lacks on an NPU."""
