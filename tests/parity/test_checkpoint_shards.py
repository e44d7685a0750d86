"""Reference: the uninterrupted run, ours and that of stock Megatron on one rank."""

import pytest

from tests.support.pretrain import LLAMA, PLAIN, pretrain
from tests.support.ranks import on_reference
from tests.support.runs import assert_same_run

pytestmark = pytest.mark.megatron(since="0.17", until="0.17", training=True)

MODEL = f"{LLAMA} --num-layers 1 --num-experts 2 --global-batch-size 1"
FLAGS = f"""{MODEL} --ckpt-format torch
    --tensor-model-parallel-size 2 --sequence-parallel --expert-tensor-parallel-size 1"""


@pytest.mark.feature("A failed save keeps the checkpoint in its folder")
@pytest.mark.deterministic
def test_every_shard_is_written_and_resumes(tmp_path):
    saved = tmp_path / "saved"
    whole, _ = pretrain(tmp_path, f"{FLAGS} --save {saved} --save-interval 2", world=2)
    resumed, _ = pretrain(tmp_path, f"{FLAGS} --load {saved} --ckpt-step 2", world=2)
    for measure in ("iterations", "losses", "grad_norms"):
        assert resumed[measure] == whole[measure][2:]
    assert_same_run(whole, pretrain(tmp_path, f"{PLAIN} {MODEL}", side=on_reference)[0])


@pytest.mark.slow
def test_off_a_shard_is_missing(tmp_path):
    flags = f"{FLAGS} --train-iters 1 --save {tmp_path}/saved --save-interval 1"
    pretrain(tmp_path, flags, world=2, disable=["checkpoint_shards"])
    assert [shard.name for shard in tmp_path.glob("saved/iter_*/mp_rank_*")] == ["mp_rank_00"]
