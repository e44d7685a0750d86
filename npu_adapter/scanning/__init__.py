"""What ``npu-adapter scan`` finds in a project."""
