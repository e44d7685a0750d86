"""CUDA's calls, HCCL, generators and the rest of the device."""
