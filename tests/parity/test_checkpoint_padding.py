"""Reference: the uninterrupted run, and stock Megatron, which loads rightly what it would save
wrongly."""

import pytest
import torch

from tests.support.checkpoints import OnGpuCluster, assert_same, resume, save_midway, without
from tests.support.gpt import Job
from tests.support.ranks import RankFailure, on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.15", until="0.19")

FORMAT = "fully_reshardable"
# Several buckets, none of which is a multiple of the 128 elements that Megatron pads to.
BUCKETS = {"overlap_grad_reduce": True, "bucket_size": 4000}
JOB = Job(batch=2, dtype=torch.bfloat16, distributed_optimizer=True, ddp=BUCKETS)


@pytest.mark.deterministic
def test_padded_buckets_resume_exactly(tmp_path):
    straight = on_npu(save_midway, JOB, tmp_path, FORMAT, 1, world=2)
    assert_same(on_npu(resume, JOB, tmp_path, FORMAT, world=2), straight)
    stock = on_reference(resume, JOB, tmp_path, FORMAT, 1, OnGpuCluster, world=2)
    for theirs, ours in zip(stock, straight, strict=True):
        for entry in ours["start"]["optimizer"].values():
            entry.pop("step", None)  # FusedAdam counts in its groups.
        assert_same(theirs["start"], ours["start"])


def test_off_the_resumed_run_goes_astray_and_only_the_audit_tells(tmp_path):
    (straight,) = on_npu(without, "checkpoint_padding", save_midway, JOB, tmp_path, FORMAT, 1)
    with pytest.raises(RankFailure, match="step_audit"):
        on_npu(resume, JOB, tmp_path, FORMAT)
    (resumed,) = on_npu(without, "step_audit", resume, JOB, tmp_path, FORMAT)
    assert resumed["losses"][0] == straight["losses"][0]
    assert abs(resumed["losses"][1] - straight["losses"][1]) > 0.01
