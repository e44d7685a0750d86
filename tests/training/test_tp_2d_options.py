"""2D tensor parallelism together with Megatron's other options, and from its flags."""

import functools

import pytest
import torch

from tests.support.gpt import Job, Trainer
from tests.support.pretrain import LLAMA, PLAIN, pretrain
from tests.support.rank import device
from tests.support.ranks import RankFailure, on_npu, on_reference
from tests.support.runs import assert_same_run
from tests.support.tp_2d import job_2d, train_each

pytestmark = pytest.mark.slow

SHORT = {"steps": 3, "batch": 2}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 4000}
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


@functools.cache
def reference():
    return on_reference(train_each, {"": Job(**SHORT)})[0][""]


def test_two_stages_of_2x2():
    for rank in on_npu(train_each, {"": job_2d(2, 2, pp=2, **SHORT)}, world=8):
        assert_same_run(rank[""], reference())


def test_overlapped_data_parallelism():
    job = job_2d(2, 1, distributed_optimizer=True, ddp=OVERLAP, **SHORT)
    for rank in on_npu(train_each, {"": job}, world=4):
        assert_same_run(rank[""], reference())


@pytest.mark.megatron(since="0.16")
def test_one_kv_head_with_its_norm_gate_and_bias():
    model = {
        "num_query_groups": 1,
        "qk_layernorm": True,
        "attention_output_gate": True,
        "add_qkv_bias": True,
    }
    (expected,) = on_reference(train_each, {"": Job(config=model, **SHORT)})
    for rank in on_npu(train_each, {"": job_2d(1, 2, model, **SHORT)}, world=2):
        assert_same_run(rank[""], expected[""])


@pytest.mark.megatron(since="0.13")
@pytest.mark.deterministic
def test_recomputation_with_dropout_and_half_precision():
    jobs = {
        "kept": job_2d(1, 2, dropout=0.1, **SHORT),
        "recomputed": job_2d(1, 2, RECOMPUTE, dropout=0.1, **SHORT),
        "bf16": job_2d(1, 2, dtype=torch.bfloat16, **SHORT),
        "fp16": job_2d(1, 2, dtype=torch.float16, spec="te", **SHORT),
    }
    for rank in on_npu(train_each, jobs, world=2):
        assert rank["recomputed"] == rank["kept"]
        assert rank["kept"]["losses"] != pytest.approx(reference()["losses"], abs=1e-3)
        assert_same_run(rank["bf16"], reference(), 0.05)
        assert_same_run(rank["fp16"], reference(), 0.01)


class Packed(Trainer):
    def model_inputs(self, rows):
        from megatron.core.packed_seq_params import PackedSeqParams

        ends = torch.tensor([0, 5, 16], dtype=torch.int32, device=device())
        packing = PackedSeqParams(
            qkv_format="thd",
            cu_seqlens_q=ends,
            cu_seqlens_kv=ends,
            max_seqlen_q=11,
            max_seqlen_kv=11,
        )
        return {**super().model_inputs(rows), "attention_mask": None, "packed_seq_params": packing}


def test_packed_sequences_match_one_rank():
    # Stock Megatron cannot pack without TransformerEngine.
    (expected,) = on_npu(train_each, {"": Job(**SHORT)}, Packed)
    assert expected[""]["losses"] != pytest.approx(reference()["losses"], abs=1e-3)
    for rank in on_npu(train_each, {"": job_2d(2, 1, pp=2, **SHORT)}, Packed, world=4):
        assert_same_run(rank[""], expected[""])


def flags_2d(x, y):
    return f"--tensor-model-parallel-size {x * y} --tp-2d --tp-x {x} --tp-y {y}"


def fused_linears(iteration, model):
    return {type(module).__name__ for module in model.modules()} & {"FusedQkvLinear2D"}


MODEL = f"{LLAMA} --num-layers 4 --global-batch-size 2 --train-iters 3"
INTERLEAVED = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"


@pytest.fixture(scope="module")
def stock_pretraining(tmp_path_factory):
    return pretrain(tmp_path_factory.mktemp("stock"), f"{PLAIN} {MODEL}", side=on_reference)[0]


@pytest.mark.parametrize(
    "layout",
    [
        f"{flags_2d(2, 1)} {INTERLEAVED}",
        f"{flags_2d(1, 2)} --context-parallel-size 2",
    ],
    ids=["interleaved", "context parallel"],
)
def test_pretrain_with_megatrons_default_flags(tmp_path, stock_pretraining, layout):
    last = pretrain(tmp_path, f"{MODEL} {layout}", after_step=fused_linears, world=4)[-1]
    assert last["observed"][0] == {"FusedQkvLinear2D"}
    assert_same_run(last, stock_pretraining)


def refusal(*args, **options):
    with pytest.raises(RankFailure) as failure:
        pretrain(*args, world=2, grace=60, **options)
    return failure.value.errors


def test_a_sequence_that_does_not_divide_is_refused_with_the_flags(tmp_path):
    for error in refusal(tmp_path, f"{flags_2d(2, 1)} --seq-length 15"):
        assert "validate_args" in error and "(15) over tp_x (2)" in error


def test_pretrain_changes_grid_only_with_reshardable_optimizer_state(tmp_path, stock_pretraining):
    common = f"{PLAIN} {MODEL} --use-distributed-optimizer"

    def saved_by(name, flags):
        saving = f"--save {tmp_path / name} --save-interval 2 --exit-interval 2"
        pretrain(tmp_path, f"{common} {flags_2d(1, 2)} {saving} {flags}", world=2)
        return f"{common} --tensor-model-parallel-size 2 --load {tmp_path / name}"

    for error in refusal(tmp_path, saved_by("flat", "")):
        assert "laid out for 2D tensor parallelism at 1x2, but this run is 1D" in error
    resumed = pretrain(tmp_path, saved_by("whole", "--dist-ckpt-optim-fully-reshardable"), world=2)
    assert_same_run(resumed[0], {k: v[2:] for k, v in stock_pretraining.items() if k != "exit"})
