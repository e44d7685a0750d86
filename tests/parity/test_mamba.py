"""Reference: stock Megatron's Mamba mixer, with the token-by-token recurrence as its kernel."""

import pytest
import torch

from tests.support import hybrids
from tests.support.errors import error_of
from tests.support.gpt import Job
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

pytestmark = pytest.mark.megatron(since="0.13")

SIZES, hybrid_model = hybrids.MAMBA, hybrids.mamba_model
JOB = Job(sequence=72, batch=2, micro_batch=2, steps=3, config=SIZES)


def job_with(tp=1, **config):
    return JOB.but(tp=tp, config={**SIZES, **config})


class Hybrid(hybrids.SplitTrainer):
    def build_gpt(self):
        return hybrid_model(self.config)


@pytest.fixture(scope="module")
def stock():
    return on_reference(hybrids.train, Hybrid, JOB)[0]


def train_and_look():
    import importlib.util

    run = hybrids.train(Hybrid, JOB)
    return run, [name for name in ("mamba_ssm", "causal_conv1d") if importlib.util.find_spec(name)]


@pytest.mark.feature("Mamba-2 hybrid")
def test_training_matches_stock_and_no_package_is_faked(stock):
    ((run, packages),) = on_npu(train_and_look)
    assert_same_run(run, stock)
    assert not packages


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(job_with(tp=2), id="tp", marks=pytest.mark.slow),
        pytest.param(job_with(tp=2, sequence_parallel=True), id="sp"),
        pytest.param(job_with(context_parallel_size=2), id="cp"),
        pytest.param(
            job_with(context_parallel_size=2, use_mamba_mem_eff_path=False),
            id="cp, separate kernels",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_two_ranks_train_as_one_stock_rank(stock, job):
    for run in on_npu(hybrids.train, Hybrid, job, world=2):
        assert_same_run(run, stock)


@pytest.mark.slow
@pytest.mark.deterministic
def test_a_bf16_job_resumes_exactly(tmp_path):
    job = job_with(tp=2).but(dtype=torch.bfloat16, distributed_optimizer=True)
    whole = on_npu(hybrids.train_and_save, Hybrid, job, tmp_path, world=2)
    assert on_npu(hybrids.resume, Hybrid, job, tmp_path, world=2) == whole


def packing_error(job, bounds):
    return hybrids.packing_error(Hybrid(job).gpt.decoder.layers[0].mixer, bounds)


@pytest.mark.megatron(since="0.16")
@pytest.mark.parametrize(("ranks", "bounds"), [(1, [0, 2, 9, 80]), (2, [0, 4, 12, 80])])
def test_packed_sequences_do_not_see_each_other(ranks, bounds):
    job = job_with(context_parallel_size=ranks)
    assert max(on_npu(packing_error, job, bounds, world=ranks)) < 1e-5


def build():
    return error_of(Hybrid, JOB)


@pytest.mark.slow
def test_off_the_error_names_the_switch():
    assert "DISABLE=mamba" in on_npu(build, disable=["mamba"])[0]
