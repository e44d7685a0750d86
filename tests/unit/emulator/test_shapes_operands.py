"""Operands that a run on shapes alone must hand on to an operator's meta kernel."""

import torch

from tests.support.kernels import needs_emulator
from tests.support.ranks import on_npu


def masked_bits():
    from npu_adapter.emulator import shapes

    shapes.start()
    with shapes.UnwrittenHostMemory():
        bits = torch.empty(2**23, dtype=torch.int32, device="npu") & 0x7F800000
    return bits.dtype, bits.shape


@needs_emulator
def test_a_number_in_a_bitwise_operator_keeps_the_tensors_dtype():
    assert on_npu(masked_bits, init=False) == [(torch.int32, (2**23,))]
