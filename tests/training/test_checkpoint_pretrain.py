"""Megatron's own `save_checkpoint` and `load_checkpoint`, driven by their flags."""

import pytest

from tests.support.pretrain import LLAMA, PLAIN, pretrain
from tests.support.ranks import compared_with

JOB = f"{PLAIN} {LLAMA} --use-distributed-optimizer --hidden-dropout 0.1 --attention-dropout 0.1"
OFFLOAD = "--optimizer-cpu-offload --optimizer-offload-fraction 0.5 --use-precision-aware-optimizer"


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(
            "--bf16 --async-save --use-persistent-ckpt-worker --ckpt-assume-constant-structure",
            id="asynchronous",
        ),
        pytest.param("--fp16 --initial-loss-scale 1024 --ckpt-format torch", id="torch format"),
        pytest.param(f"--bf16 {OFFLOAD} --dist-ckpt-optim-fully-reshardable", id="offload"),
    ],
)
@pytest.mark.deterministic
def test_pretrain_resumes_exactly(flags, tmp_path):
    compared_with("the uninterrupted run")
    flags, saved = f"{JOB} {flags}".split(), tmp_path / "saved"
    (whole,) = pretrain(tmp_path, [*flags, "--save", saved, "--save-interval", 2])
    assert (saved / "latest_checkpointed_iteration.txt").read_text().strip() == "4"
    (resumed,) = pretrain(tmp_path, [*flags, "--load", saved, "--ckpt-step", 2])
    for measure in ("iterations", "losses", "grad_norms"):
        assert resumed[measure] == whole[measure][2:]
