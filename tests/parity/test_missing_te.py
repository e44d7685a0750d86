"""Reference: stock Megatron with the mended router of tests/support/stock_mends.py."""

import torch

from tests.support.errors import error_of
from tests.support.gpt import start_megatron, train
from tests.support.moe import moe_job, stock_run
from tests.support.rank import device, megatron_release
from tests.support.ranks import on_npu


def test_moe_trains_as_upstream_does():
    torch.testing.assert_close(on_npu(train, moe_job())[0], stock_run(), rtol=0, atol=1e-4)


def recomputed_gradient():
    from megatron.core.tensor_parallel.random import CheckpointWithoutOutput

    x = torch.arange(3.0, device=device()).requires_grad_()
    checkpoint = CheckpointWithoutOutput()
    result = checkpoint.checkpoint(torch.square, x).square().sum()
    checkpoint.discard_output_and_register_recompute(result)
    result.backward()
    return x.grad.tolist()


def mended_paths():
    from megatron.core.utils import is_te_min_version

    start_megatron()
    return is_te_min_version("1.0"), recomputed_gradient()


def test_the_version_test_and_recomputation_work():
    assert on_npu(mended_paths) == [(False, [0.0, 4.0, 32.0])]


def faults():
    from megatron.core.utils import is_te_min_version

    errors = (
        error_of(train, moe_job()),
        error_of(is_te_min_version, "1.0"),
        error_of(recomputed_gradient),
    )
    return megatron_release(), errors


def test_off_each_fault_is_back_in_the_releases_that_have_it():
    release, (router, version, recompute) = on_npu(faults, disable=["missing_te"])[0]
    assert ("te_general_gemm" in (router or "")) == ((0, 13) <= release <= (0, 16))
    assert (version is not None) == (release <= (0, 16))
    assert ("FP8GlobalStateManager" in (recompute or "")) == ((0, 13) <= release <= (0, 19))
