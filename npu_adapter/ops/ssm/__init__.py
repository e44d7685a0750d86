"""The layers of hybrid models that keep a state: the gated delta rule and Mamba-2's scan.

torch_npu cannot train either, so they are written in matmuls over chunks of tokens. Functions take
the names and arguments of the CUDA kernels whose place they take.
"""
