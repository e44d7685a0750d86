"""Reference: stock Megatron without FSDP, and the uninterrupted run."""

import math

import pytest

from tests.support.checkpoints import without
from tests.support.pretrain import LLAMA, PLAIN, pretrain, pretrain_here
from tests.support.ranks import RankFailure, on_npu, on_reference
from tests.support.releases import installed_version, release_of

pytestmark = pytest.mark.megatron(since="0.17", training=True)

FSDP = "--use-megatron-fsdp --ckpt-format fsdp_dtensor --use-distributed-optimizer"
SHARDED = f"{FSDP} --data-parallel-sharding-strategy optim_grads_params"
BF16 = "--bf16"
if release_of(installed_version(training=True)) >= (0, 21):
    BF16 += " --megatron-fsdp-main-grads-dtype fp32"
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
EXPERTS = "--num-experts 2 --moe-grouped-gemm --expert-model-parallel-size 2"


def run_and_resume(folder, flags):
    flags, saved = flags.split(), folder / "saved"
    whole, _ = pretrain(folder, [*flags, "--save", saved, "--save-interval", 2], world=2)
    resumed, _ = pretrain(folder, [*flags, "--load", saved, "--ckpt-step", 2], world=2)
    for measure in ("iterations", "losses", "grad_norms"):
        assert resumed[measure] == whole[measure][2:]
    return whole


def assert_as_stock(run, folder, flags="", start=0):
    (stock,) = pretrain(folder, f"{PLAIN} {flags}", side=on_reference)
    assert run["losses"] == pytest.approx(stock["losses"][start:], rel=1e-5)
    assert run["grad_norms"] == pytest.approx(stock["grad_norms"][start:], rel=1e-4)


@pytest.mark.feature("Megatron-FSDP with default flags, and an exact resume")
@pytest.mark.deterministic
def test_default_flags_train_as_stock_megatron_does_and_resume_exactly(tmp_path):
    assert_as_stock(run_and_resume(tmp_path, f"{SHARDED} {LLAMA}"), tmp_path, LLAMA)


@pytest.mark.slow
def test_micro_batches_and_tied_weights_add_up_where_gradients_are_not_sharded(tmp_path):
    flags = f"{FSDP} --data-parallel-sharding-strategy optim"
    assert_as_stock(pretrain(tmp_path, flags, world=2)[0], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["", "--ddp-average-in-collective"])
def test_experts_that_are_spread_over_all_ranks_get_the_gradients_of_one_rank(reduction, tmp_path):
    found, _ = pretrain(tmp_path, f"{SHARDED} {LLAMA} {EXPERTS} {reduction}", world=2)
    (expected,) = pretrain(tmp_path, f"{PLAIN} {LLAMA} --num-experts 2", side=on_reference)
    for measure in ("losses", "grad_norms"):
        assert found[measure] == pytest.approx(expected[measure], rel=1e-5)


@pytest.mark.slow
@pytest.mark.deterministic
def test_experts_in_bf16_train_as_without_it_and_resume_from_an_asynchronous_save(tmp_path):
    job = f"{LLAMA} {EXPERTS}"
    saving = "--async-save --use-persistent-ckpt-worker"
    found = run_and_resume(tmp_path, f"{SHARDED} {BF16} {job} {saving}")
    expected, _ = pretrain(tmp_path, f"--bf16 {job}", world=2)
    assert found["losses"] == pytest.approx(expected["losses"], rel=3e-3)
    assert found["grad_norms"] == pytest.approx(expected["grad_norms"], rel=3e-2)


@pytest.mark.slow
def test_a_model_born_on_meta_goes_on_from_a_checkpoint_as_stock_megatron_trains(tmp_path):
    flags, saved = f"{SHARDED} {LLAMA}", tmp_path / "saved"
    pretrain(tmp_path, f"{flags} --exit-interval 1 --save {saved} --save-interval 1", world=2)
    resumed, _ = pretrain(
        tmp_path, f"{flags} --init-model-with-meta-device --load {saved}", world=2
    )
    assert_as_stock(resumed, tmp_path, LLAMA, start=1)


@pytest.mark.slow
@pytest.mark.deterministic
def test_a_model_born_on_meta_learns_and_resumes_exactly(tmp_path):
    # Megatron's own small weights start near the uniform loss, and need more steps to leave it.
    flags = f"{BF16} {LLAMA} {DROPOUT} --init-model-with-meta-device --train-iters 8 --lr 1e-2"
    losses = run_and_resume(tmp_path, f"{SHARDED} {flags} --global-batch-size 8")["losses"]
    assert losses[0] == pytest.approx(math.log(64), abs=0.1) and losses[-1] < losses[0] - 0.1


def test_off_it_asks_for_transformer_engine(tmp_path):
    call = without, "megatron_fsdp", pretrain_here, tmp_path, SHARDED.split()
    with pytest.raises(RankFailure, match="requires Transformer Engine"):
        on_npu(*call, init=False, training=True)
