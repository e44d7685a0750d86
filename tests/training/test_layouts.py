"""Every layout trains to the losses of stock Megatron on one rank."""

import functools

import pytest
import torch

from tests.support.gpt import Job, train
from tests.support.ranks import on_npu, on_reference

OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 4000}
OVERLAPPED = Job(distributed_optimizer=True, ddp=OVERLAP)
SEQUENCE_PARALLEL = {"sequence_parallel": True}

LAYOUTS = {
    "one rank": (1, Job()),
    "dp2": (2, Job()),
    "dp2 overlapped": (2, OVERLAPPED),
    "tp2 sequence parallel": (2, OVERLAPPED.but(tp=2, config=SEQUENCE_PARALLEL)),
    "pp2": (2, OVERLAPPED.but(pp=2)),
    "pp2 unbatched sends": (2, Job(pp=2, config={"batch_p2p_comm": False})),
    "tp2 pp2": (4, OVERLAPPED.but(tp=2, pp=2, config=SEQUENCE_PARALLEL)),
}


@functools.cache
def reference(llama):
    return on_reference(train, Job(llama=llama))[0]


@pytest.mark.parametrize("llama", [True, False], ids=["llama", "gpt2"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp32_matches_one_reference_rank(layout, llama):
    world, job = LAYOUTS[layout]
    for run in on_npu(train, job.but(llama=llama), world=world):
        assert run["losses"] == pytest.approx(reference(llama)["losses"], abs=1e-4)
        assert run["grad_norms"] == pytest.approx(reference(llama)["grad_norms"], abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "layout", ["dp2 overlapped", pytest.param("tp2 pp2", marks=pytest.mark.slow)]
)
def test_half_precision_trains(layout, dtype):
    world, job = LAYOUTS[layout]
    losses = on_npu(train, job.but(dtype=dtype, steps=8), world=world)[0]["losses"]
    assert losses[:4] == pytest.approx(reference(True)["losses"], abs=0.03)
    assert losses[-1] < losses[0] - 0.3
