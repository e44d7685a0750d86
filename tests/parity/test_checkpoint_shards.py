"""Reference: the uninterrupted run."""

import pytest

from tests.support.pretrain import LLAMA, pretrain

pytestmark = pytest.mark.megatron(since="0.17", until="0.17", training=True)

FLAGS = f"""{LLAMA} --num-layers 1 --num-experts 2 --ckpt-format torch --global-batch-size 1
    --tensor-model-parallel-size 2 --sequence-parallel --expert-tensor-parallel-size 1"""


@pytest.mark.feature("A failed save keeps the checkpoint in its folder")
def test_every_shard_is_written_and_resumes(tmp_path):
    saved = tmp_path / "saved"
    whole, _ = pretrain(tmp_path, f"{FLAGS} --save {saved} --save-interval 2", world=2)
    resumed, _ = pretrain(tmp_path, f"{FLAGS} --load {saved} --ckpt-step 2", world=2)
    for measure in ("iterations", "losses", "grad_norms"):
        assert resumed[measure] == whole[measure][2:]


@pytest.mark.slow
def test_off_a_shard_is_missing(tmp_path):
    flags = f"{FLAGS} --train-iters 1 --save {tmp_path}/saved --save-interval 1"
    pretrain(tmp_path, flags, world=2, disable=["checkpoint_shards"])
    assert [shard.name for shard in tmp_path.glob("saved/iter_*/mp_rank_*")] == ["mp_rank_00"]
