"""What ``npu-adapter doctor`` finds out about a host."""
