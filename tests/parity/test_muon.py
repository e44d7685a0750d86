"""Reference: stock Megatron and emerging-optimizers on the CPU, beside a mock of Triton."""

import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support import gpt
from tests.support.errors import error_of
from tests.support.ranks import compared_with, on_bare_torch, on_npu
from tests.support.runs import assert_same_run

# ci/environment keeps it apart: where it is installed, stock Megatron imports Triton.
PACKAGE = Path(torch.__file__).parents[2] / "emerging-optimizers"
JOB = gpt.Job(batch=2, dtype=torch.bfloat16, optimizer={"optimizer": "muon", "lr": 1e-2})
# Megatron is to be imported after the path has changed.
FRESH = {"NPU_ADAPTER_LOG": "info"}

# 0.21 needs a newer emerging-optimizers than has been released.
with_the_package = pytest.mark.megatron(since="0.18", until="0.20")


def import_a_miniature(folder):
    (folder / "emerging_optimizers.py").write_text("import triton\nDEVICE = 'cuda'")
    sys.path.insert(0, str(folder))
    sys.modules["triton"] = None
    return error_of(__import__, "emerging_optimizers") or sys.modules["emerging_optimizers"].DEVICE


def test_the_package_is_translated_unless_the_patch_is_off(tmp_path):
    assert on_npu(import_a_miniature, tmp_path, init=False, env=FRESH) == ["npu"]
    assert "triton" in on_npu(import_a_miniature, tmp_path, init=False, disable=["muon"])[0]


def with_package(function, *args):
    sys.path.append(str(PACKAGE))
    return function(*args)


def train(job):
    trainer = gpt.Trainer(job)
    kinds = {type(part.optimizer).__name__ for part in trainer.optimizer.chained_optimizers}
    return trainer.run(job.steps), kinds


def train_stock(job):
    from tests.support import rank

    sys.path.append(str(PACKAGE))
    rank.prepare_reference()
    with mock.patch.dict(sys.modules, {"triton": mock.MagicMock(), "triton.language": mock.Mock()}):
        import emerging_optimizers.triton_kernels as kernels
    sys.modules["emerging_optimizers.triton_kernels"] = kernels
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    return train(job)


@with_the_package
@pytest.mark.feature("Muon")
def test_muon_trains_as_stock():
    compared_with("stock Megatron and emerging-optimizers on CPU and Gloo")
    expected, _ = on_bare_torch(train_stock, JOB, env={"NPU_ADAPTER": "0"})[0]
    run, kinds = on_npu(with_package, train, JOB, env=FRESH)[0]
    assert any("Muon" in kind for kind in kinds)
    assert_same_run(run, expected, 1e-2, relative=True)


@with_the_package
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
