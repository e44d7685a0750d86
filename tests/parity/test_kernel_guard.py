"""Reference: stock Megatron. tests/unit/test_guard.py has a fault for each kernel."""

import pytest

from tests.support import faults
from tests.support.gpt import Job, train
from tests.support.kernels import needs_emulator
from tests.support.ranks import on_npu, on_reference, shared_reference

JOB = Job(steps=3)


@shared_reference
def stock():
    return on_reference(train, JOB)[0]


def train_and_count(job):
    from npu_adapter.ops import guard

    return train(job), {operator for operator, _ in guard.verdicts}


@pytest.mark.deterministic
@pytest.mark.feature("The kernel guard")
def test_a_guarded_job_trains_as_stock_megatron_and_as_an_unguarded_one_to_the_bit():
    guarded, checked = on_npu(train_and_count, JOB)[0]
    assert checked >= {"npu_rms_norm", "npu_fusion_attention_grad", "_fused_adamw_"}
    assert on_npu(train_and_count, JOB, disable=["kernel_guard"])[0] == (guarded, set())
    for name, values in stock().items():
        assert guarded[name] == pytest.approx(values, rel=1e-4)


def train_on_wrong_kernels(job):
    with (
        faults.planted("npu_rms_norm_backward", faults.scaled(0)),
        faults.planted("npu_fusion_attention", faults.called_with(atten_mask=None)),
    ):
        return train(job)


@needs_emulator
def test_a_job_on_wrong_kernels_is_right_with_the_guard_and_wrong_without():
    guarded = on_npu(train_on_wrong_kernels, JOB)
    unguarded = on_npu(train_on_wrong_kernels, JOB, disable=["kernel_guard"])
    assert guarded.output.count("WRONG KERNEL") == 2 and "WRONG" not in unguarded.output
    for name, values in stock().items():
        assert guarded[0][name] == pytest.approx(values, rel=1e-4)
        assert unguarded[0][name] != pytest.approx(values, rel=1e-3)
