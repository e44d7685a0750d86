"""The NPU's fused operators under Megatron's layers."""
