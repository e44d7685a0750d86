"""Megatron's own `save_checkpoint` and `load_checkpoint`, driven by their flags."""

import os
from pathlib import Path

import pytest

from tests.support.pretrain import LLAMA, PLAIN, pretrain, pretrain_here
from tests.support.ranks import compared_with, on_npu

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


def save_at_the_same_time(folder, flags):
    """Each rank's file is half written when the other's is finished."""
    import torch
    import torch.distributed as dist

    save = torch.save

    def save_slowly(state, file, *args, **kwargs):
        if not isinstance(file, str | os.PathLike):
            return save(state, file, *args, **kwargs)
        save({**state, "writer": "x" * 1000 * dist.get_rank()}, folder / f"{dist.get_rank()}.pt")
        content = (folder / f"{dist.get_rank()}.pt").read_bytes()
        with Path(file).open("wb", buffering=0) as stream:
            for part, turn in (
                (content[:4000], dist.get_rank()),
                (content[4000:], 1 - dist.get_rank()),
            ):
                for now in range(2):
                    dist.barrier()
                    if now == turn:
                        stream.write(part)
        dist.barrier()

    torch.save = save_slowly
    return pretrain_here(folder, flags)


@pytest.mark.slow
@pytest.mark.deterministic
def test_context_parallel_ranks_do_not_write_into_each_others_file(tmp_path):
    compared_with("the uninterrupted run")
    flags, saved = f"{LLAMA} --context-parallel-size 2 --ckpt-format torch", tmp_path / "saved"
    saving = f"{flags} --save {saved} --save-interval 2".split()
    whole, _ = on_npu(save_at_the_same_time, tmp_path, saving, world=2, init=False, training=True)
    assert [file.name for file in saved.glob("iter_0000002/*/*")] == ["model_optim_rng.pt"]
    resumed, _ = pretrain(tmp_path, f"{flags} --load {saved} --ckpt-step 2", world=2)
    assert resumed["losses"] == whole["losses"][2:]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--num-experts 2 --expert-tensor-parallel-size 2",
        "--context-parallel-size 2 --optimizer dist_muon",
    ],
)
def test_different_shards_that_would_share_a_file_are_refused(flags, tmp_path):
    flags = f"{LLAMA} {flags} --ckpt-format torch --save {tmp_path}/saved --save-interval 2"
    with pytest.raises(Exception, match="would write the same file; use torch_dist"):
        pretrain(tmp_path, flags, world=2)
