"""Reference: stock Megatron's unfused softmax."""

import pytest
import torch

from tests.support.errors import error_of
from tests.support.gpt import Job, train
from tests.support.kernels import (
    BF16,
    F32,
    Parity,
    hidden,
    leaf,
    sample,
    traced_training,
    with_gradients,
)
from tests.support.rank import device, on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

KERNEL = "npu::npu_scaled_masked_softmax"
CASES = {
    "causal": {},
    "causal type, other mask": {"mask": (2, 1, 32, 32)},
    "padding": {"mask_type": "padding", "mask": (2, 1, 1, 64), "keys": 64},
    "flat mask": {"mask_type": "padding", "mask": (32, 32)},
    "scaled": {"scale": 4},
    "fp32 scores in a bf16 model": {"scores_dtype": F32},
    "torch: no mask": {"mask_type": "padding"},
    "torch: odd length": {"mask_type": "padding", "mask": (2, 1, 32, 48), "keys": 48, "scale": 2},
    "torch: flag off": {"flag": False},
    "torch: window": {"window_size": (3, 0), "since": "0.15"},
}


def run_case(dtype, mask_type="causal", mask=None, keys=32, scale=None, flag=True, **others):
    from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.utils import attention_mask_func

    torch.manual_seed(0)
    # The scale undoes query-key layer scaling, which has divided the scores by it.
    scores = leaf(sample(2, 2, 32, keys) / (scale or 1), others.pop("scores_dtype", dtype))
    softmax = FusedScaleMaskSoftmax(
        *(False, dtype == BF16, AttnMaskType[mask_type], flag and on_npu_side()),
        *(attention_mask_func, True, scale),
        **others,
    )
    # Stock Megatron masks in place.
    return with_gradients(softmax(scores * 1, mask and hidden(*mask).to(device())), scores)


PARITY = Parity(run_case, CASES)


@PARITY.each
def test_values_and_gradients_match_stock(name, dtype):
    operators = PARITY.check(name, dtype)
    assert (KERNEL in operators) != name.startswith("torch")


def train_with_megatrons_own_attention(job):
    from megatron.core.transformer.enums import AttnBackend

    config = {"masked_softmax_fusion": True, "attention_backend": AttnBackend.local}
    return traced_training(job.but(config=config))


@pytest.mark.parametrize(("dtype", "tolerance"), [(F32, 1e-4), (BF16, 2e-2)], ids=str)
def test_training_calls_the_kernel_and_matches_stock(dtype, tolerance):
    job = Job(steps=2, sequence=32, dtype=dtype)
    ours, operators = on_npu(train_with_megatrons_own_attention, job)[0]
    assert {KERNEL, f"{KERNEL}_backward"} <= operators
    assert_same_run(ours, on_reference(train, job)[0], tolerance, relative=True)


def error_in(case):
    return error_of(run_case, BF16, **case)


def test_a_malformed_mask_is_refused():
    assert "broadcasts to [2, 2, 32, 32]" in on_npu(error_in, {"mask": (3, 1, 32, 32)})[0]


def test_off_the_flag_needs_a_cuda_extension():
    assert "scaled_masked_softmax_cuda" in on_npu(error_in, {}, disable=["masked_softmax"])[0]
