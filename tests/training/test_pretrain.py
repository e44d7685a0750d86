"""megatron.training from flags: an indexed dataset, "nccl", saving, --load and SIGTERM."""

import os
import signal

import pytest

from tests.support.pretrain import LLAMA, PLAIN, pretrain
from tests.support.ranks import on_reference

JOB = f"{PLAIN} {LLAMA} --bf16 --use-distributed-optimizer --hidden-dropout 0.1"


def backend(iteration, model):
    import torch

    return torch.distributed.get_backend(), next(model.parameters()).device.type


def terminate_last_rank(iteration, model):
    if iteration == 2 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGTERM)


def checkpoints(folder):
    return ["--save", folder / "saved", "--load", folder / "saved", "--save-interval", 100]


@pytest.mark.feature("`pretrain()` on an indexed dataset")
def test_trains_as_stock_megatron_does(tmp_path):
    flags = f"{PLAIN} {LLAMA} --eval-iters 1"
    (stock,) = pretrain(tmp_path, flags, side=on_reference)
    ours, _ = pretrain(
        tmp_path, f"{flags} --tensor-model-parallel-size 2", world=2, after_step=backend
    )
    assert ours["observed"] == [("hccl", "npu")] * 4
    assert ours["losses"] == pytest.approx(stock["losses"], rel=1e-5)
    assert ours["grad_norms"] == pytest.approx(stock["grad_norms"], rel=1e-4)


@pytest.mark.feature("`pretrain()`: SIGTERM, save and exact `--load`")
@pytest.mark.deterministic
def test_sigterm_to_one_rank_saves_and_load_continues_exactly(tmp_path):
    whole, _ = pretrain(tmp_path, JOB, world=2)
    flags = [*JOB.split(), *checkpoints(tmp_path), "--exit-signal-handler"]

    stopped = pretrain(tmp_path, flags, world=2, after_step=terminate_last_rank)
    assert [(rank["iterations"], rank["exit"]) for rank in stopped] == [([1, 2], 0)] * 2
    latest = tmp_path / "saved" / "latest_checkpointed_iteration.txt"
    assert latest.read_text().strip() == "2"

    resumed, _ = pretrain(tmp_path, flags, world=2)
    assert resumed["iterations"] == [3, 4]
    for measure in ("losses", "grad_norms"):
        assert stopped[0][measure] + resumed[measure] == whole[measure]
    assert latest.read_text().strip() == "4"
