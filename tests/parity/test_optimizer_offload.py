"""Reference: stock Megatron without the offload, and the uninterrupted run."""

import pytest
import torch

from tests.support.checkpoints import BY_BUCKET, OFFLOAD, Resumable, assert_same, without
from tests.support.gpt import Job
from tests.support.ranks import RankFailure, on_npu, on_reference

FP32 = Job(batch=2, distributed_optimizer=True)
MIXED = FP32.but(dtype=torch.bfloat16)


class WithAnFp32Parameter(Resumable):
    def distribute(self, module):
        """The last norm's weight, which Float16Module has just narrowed."""
        from megatron.core import distributed

        wrap = distributed.DistributedDataParallel

        def widen_and_wrap(*args):
            norm = module.decoder.final_layernorm.float()
            norm.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
            norm.register_forward_hook(lambda _, __, output: output.to(self.job.dtype))
            return wrap(*args)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(distributed, "DistributedDataParallel", widen_and_wrap)
            return super().distribute(module)


def train(job):
    run = WithAnFp32Parameter(job)
    return run.run(3), run.weights()["decoder.final_layernorm.weight"]


def train_offloaded(job):
    """With the fp32 parameter on the host, and with it on the device."""
    fractions = ({**OFFLOAD, "optimizer_offload_fraction": f} for f in (1.0, 0.01))
    return [on_npu(train, job.but(optimizer=settings), world=2)[0] for settings in fractions]


@pytest.mark.feature("CPU offload with an fp32 parameter")
@pytest.mark.parametrize(("job", "tolerance"), [(FP32, 1e-4), (MIXED, 2e-2)], ids=["fp32", "bf16"])
def test_it_trains_as_without_the_offload(job, tolerance):
    ((expected, expected_norm),) = on_reference(train, job)
    for found, norm in train_offloaded(job):
        for measure in ("losses", "grad_norms"):
            assert found[measure] == pytest.approx(expected[measure], rel=tolerance)
        assert norm.dtype == torch.float32
        # Three steps move a weight by up to 9e-3.
        assert (norm - expected_norm).abs().median() < 3e-4


def go_on_twice(folder):
    run = WithAnFp32Parameter(MIXED.but(optimizer=OFFLOAD))
    run.run(1)
    run.save(folder, BY_BUCKET)
    straight = run.run(2), run.weights()
    run.load(folder, BY_BUCKET)
    return (run.run(2), run.weights()), straight


def test_it_resumes_exactly(tmp_path):
    assert_same(*on_npu(go_on_twice, tmp_path)[0])


@pytest.mark.megatron(until="0.19")
def test_off_the_optimizer_cannot_be_built():
    with pytest.raises(RankFailure, match="non-leaf"):
        on_npu(without, "optimizer_offload", train, MIXED.but(optimizer=OFFLOAD))
