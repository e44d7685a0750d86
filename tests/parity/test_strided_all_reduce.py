"""Reference: stock Megatron's sum of a contiguous tensor."""

import torch

from tests.support import gpt
from tests.support.checkpoints import without
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import installed_version, release_of


def summed(is_strided):
    from megatron.core import parallel_state, tensor_parallel

    if not parallel_state.is_initialized():
        gpt.start_megatron(tp=2)
    x = torch.arange(12.0, device=device()).view(3, 4).t()
    return tensor_parallel.reduce_from_tensor_model_parallel_region(
        x if is_strided else x.contiguous()
    )


def with_and_without():
    return summed(True), without("strided_all_reduce", summed, True)


def test_a_strided_tensor_is_summed():
    found, unfixed = on_npu(with_and_without, world=2)[0]
    stock = on_reference(summed, False, world=2)[0]
    assert torch.equal(found, stock)
    assert torch.equal(unfixed, stock / 2 if release_of(installed_version()) < (0, 19) else stock)
