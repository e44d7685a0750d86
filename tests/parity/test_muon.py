"""Reference: stock Megatron and emerging-optimizers on the CPU, beside a mock of Triton."""

import sys
from pathlib import Path

import pytest
import torch

from tests.support import gpt, stock_mends
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

# ci/environment keeps it apart: where it is installed, stock Megatron imports Triton.
PACKAGE = Path(torch.__file__).parents[2] / "emerging-optimizers"
JOB = gpt.Job(batch=2, dtype=torch.bfloat16, optimizer={"optimizer": "muon", "lr": 1e-2})
# By default Muon orthogonalises in bf16, whatever the weights are.
FP32 = JOB.but(dtype=torch.float32, optimizer={**JOB.optimizer, "muon_fp32_matmul_prec": "highest"})
# Megatron is to be imported after the path has changed.
FRESH = {"NPU_ADAPTER_LOG": "info"}

# 0.21 needs a newer emerging-optimizers than has been released.
pytestmark = pytest.mark.megatron(since="0.18", until="0.20")


def with_package(function, *args):
    sys.path.append(str(PACKAGE))
    return function(*args)


def train(job):
    trainer = gpt.Trainer(job)
    kinds = {type(part.optimizer).__name__ for part in trainer.optimizer.chained_optimizers}
    assert any("Muon" in kind for kind in kinds)
    before = {name: weight.detach().clone() for name, weight in trainer.gpt.named_parameters()}
    run = trainer.run(job.steps)
    return run, {name: weight - before[name] for name, weight in trainer.gpt.named_parameters()}


def train_both():
    from megatron.core import parallel_state

    half = train(JOB)
    parallel_state.destroy_model_parallel()
    return half, train(FP32)


def train_stock():
    stock_mends.import_muon_without_triton()
    return train_both()


@pytest.mark.feature("Muon")
def test_muon_trains_as_stock():
    stock_half, (stock, wanted) = on_reference(with_package, train_stock, preloaded=False)[0]
    half, (run, updates) = on_npu(with_package, train_both, env=FRESH)[0]
    assert_same_run(half[0], stock_half[0], 1e-2, relative=True)
    assert_same_run(run, stock, 1e-5, relative=True)
    for name, update in wanted.items():
        assert (updates[name] - update).norm() < 1e-3 * update.norm(), name


@pytest.mark.deterministic
def test_muon_resumes_exactly_under_tensor_parallelism(tmp_path):
    job, options = JOB.but(tp=2, spec="te"), {"world": 2, "env": FRESH}
    straight = on_npu(with_package, save_midway, job, tmp_path, **options)
    assert on_npu(with_package, resume, job, tmp_path, **options) == straight


def save_midway(job, folder):
    trainer = gpt.Trainer(job)
    trainer.run(2)
    trainer.save(folder)
    return trainer.run(2)


def resume(job, folder):
    trainer = gpt.Trainer(job)
    trainer.load(folder)
    return trainer.run(2)
