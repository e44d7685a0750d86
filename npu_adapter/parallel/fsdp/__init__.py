"""PyTorch's FSDP2 and DTensor parallelism on the NPU. Nothing here needs Megatron."""
