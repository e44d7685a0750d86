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


def assert_as_stock(run, folder, flags=""):
    (stock,) = pretrain(folder, f"{PLAIN} {flags}", side=on_reference)
    assert run["losses"] == pytest.approx(stock["losses"], rel=1e-5)
    assert run["grad_norms"] == pytest.approx(stock["grad_norms"], rel=1e-4)


@pytest.mark.feature("Megatron-FSDP with default flags, and an exact resume")
def test_default_flags_train_as_stock_megatron_does_and_resume_exactly(tmp_path):
    assert_as_stock(run_and_resume(tmp_path, f"{SHARDED} {LLAMA}"), tmp_path, LLAMA)


@pytest.mark.slow
def test_micro_batches_and_tied_weights_add_up_where_gradients_are_not_sharded(tmp_path):
    flags = f"{FSDP} --data-parallel-sharding-strategy optim"
    assert_as_stock(pretrain(tmp_path, flags, world=2)[0], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        f"{BF16} {DROPOUT} --init-model-with-meta-device",
        f"{BF16} {LLAMA} {EXPERTS} --async-save --use-persistent-ckpt-worker",
    ],
    ids=["born on meta", "experts, saved asynchronously"],
)
def test_other_jobs_learn_and_resume_exactly(flags, tmp_path):
    losses = run_and_resume(tmp_path, f"{SHARDED} {flags}")["losses"]
    assert losses[0] == pytest.approx(math.log(64), abs=0.1) and losses[-1] < losses[0]


def test_off_it_asks_for_transformer_engine(tmp_path):
    call = without, "megatron_fsdp", pretrain_here, tmp_path, SHARDED.split()
    with pytest.raises(RankFailure, match="requires Transformer Engine"):
        on_npu(*call, init=False, training=True)
