"""One short run of each feature, for ci/matrix to repeat on every release.

With the tests that are marked `feature` in tests/parity, where a new patch puts its own, they must
call every patch. Unless a test says otherwise, its reference is the same release without the
adapter, on one rank.
"""

import functools

import pytest
import torch

from tests.support import checkpoints, context_parallel, moe, specs, tp_2d
from tests.support.gpt import Job, train
from tests.support.pretrain import LLAMA, PLAIN, pretrain
from tests.support.rank import device
from tests.support.ranks import compared_with, on_npu, on_reference
from tests.support.runs import assert_same_run

pytestmark = pytest.mark.slow
feature = pytest.mark.feature

JOB = Job(steps=3, batch=2, sequence=32)
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 4000}
SHARDED = JOB.but(distributed_optimizer=True, ddp=OVERLAP)
SEQUENCE_PARALLEL = {"sequence_parallel": True}
FUSIONS = {"apply_rope_fusion": True, "bias_activation_fusion": True, "persist_layer_norm": True}


@functools.cache
def stock(llama=True):
    return on_reference(train, JOB.but(llama=llama))[0]


def assert_matches(runs, expected):
    for run in runs:
        assert_same_run(run, expected)


def case(name, *values, marks=()):
    return pytest.param(*values, id=name, marks=[feature(name), *marks])


@pytest.mark.parametrize(
    ("world", "job"),
    [
        case("GPT on one rank", 1, JOB.but(llama=False)),
        case("Data parallel, distributed optimizer", 2, SHARDED),
        case("Tensor and sequence parallel", 2, SHARDED.but(tp=2, config=SEQUENCE_PARALLEL)),
        case("Pipeline parallel", 2, SHARDED.but(pp=2)),
        case(
            "Gradient accumulation fusion",
            1,
            specs.configured(JOB, gradient_accumulation_fusion=True),
        ),
    ],
)
def test_training(world, job):
    assert_matches(on_npu(train, job, world=world), stock(job.llama))


@feature("2D tensor parallel")
def test_a_grid_of_two_by_two():
    job = JOB.but(llama=False, tp=4, config=tp_2d.grid(2, 2))
    assert_matches(on_npu(train, job, world=4), stock(job.llama))


def train_on_kernels(job, kernels):
    run, operators = moe.operators_of(train, job)
    assert {f"npu::npu_{kernel}" for kernel in kernels.split()} - operators == set()
    return run


@feature("Llama on fused attention, RMSNorm, RoPE and SwiGLU")
def test_fused_kernels():
    kernels = "fusion_attention rms_norm rotary_mul swiglu"
    assert_matches(on_npu(train_on_kernels, JOB.but(config=FUSIONS), kernels), stock())


def train_on_megatrons_own_attention():
    from megatron.core.transformer.enums import AttnBackend

    job = specs.configured(JOB, masked_softmax_fusion=True, attention_backend=AttnBackend.local)
    return train_on_kernels(job, "scaled_masked_softmax")


@feature("Fused softmax")
def test_fused_softmax():
    assert_matches(on_npu(train_on_megatrons_own_attention), stock())


GROUPED = {"moe_grouped_gemm": True, "moe_permute_fusion": True, "expert_model_parallel_size": 2}
ONLY_0_16 = pytest.mark.megatron(since="0.16", until="0.16")


@feature("Grouped experts, expert parallel")
@pytest.mark.parametrize(
    "spec",
    [
        pytest.param("local", marks=pytest.mark.megatron(until="0.15")),
        pytest.param("te", marks=ONLY_0_16),  # whose local grouped experts refuse fp32
        pytest.param("local", marks=pytest.mark.megatron(since="0.17")),
    ],
)
def test_experts(spec):
    job = moe.moe_job(spec=spec, **GROUPED)
    assert_matches(on_npu(train_on_kernels, job, "grouped_matmul", world=2), moe.stock_run())


@feature("Grouped experts, expert parallel")
@ONLY_0_16
def test_a_bf16_step_of_the_local_experts():
    job = moe.moe_job(torch.bfloat16, **GROUPED).but(steps=1)
    ours = on_npu(train_on_kernels, job, "grouped_matmul", world=2)[0]
    expected = {name: values[:1] for name, values in moe.stock_run(torch.bfloat16).items()}
    torch.testing.assert_close(ours, expected, rtol=0.02, atol=0)


@feature("TransformerEngine spec, from a local checkpoint")
@pytest.mark.megatron(since="0.13")
@pytest.mark.parametrize("model", ["llama", "mla"])
def test_transformer_engine_spec(tmp_path, model):
    job = specs.MODELS[model]
    (expected,) = on_reference(specs.train, job, None, str(tmp_path))
    assert_matches(on_npu(specs.train, job.but(spec="te"), str(tmp_path)), expected)


@feature("Context parallel, Ulysses and ring")
def test_context_parallel():
    job = context_parallel.PLAIN.but(steps=3)
    jobs = {algorithm: job.split(2, algorithm) for algorithm in ("a2a", "p2p")}
    for run in on_npu(context_parallel.train_each, jobs, world=2)[0].values():
        context_parallel.assert_matches_one_rank(run, job)


@feature("Exact resume on two ranks")
@pytest.mark.deterministic
def test_resume_is_exact(tmp_path):
    compared_with("the uninterrupted run")
    recompute = {"recompute_granularity": "selective", "recompute_modules": ["layernorm", "mlp"]}
    job = SHARDED.but(dtype=torch.bfloat16, dropout=0.1, config=recompute)
    straight = on_npu(checkpoints.save_midway, job, tmp_path, world=2)
    checkpoints.assert_same(on_npu(checkpoints.resume, job, tmp_path, world=2), straight)


@feature("Asynchronous save")
def test_asynchronous_save_holds_the_state_it_began_with(tmp_path):
    checkpoints.assert_same(*on_npu(checkpoints.train_during_a_save, tmp_path)[0])


def train_as_a_cuda_script_does(folder):
    """With its own CUDA calls, "nccl", and a dataset that Megatron's helper indexes."""
    from megatron.core.datasets.utils import compile_helpers

    torch.cuda.set_device(0)
    torch.distributed.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
    compile_helpers()
    from megatron.core.datasets import helpers

    lengths = torch.tensor([5, 4], dtype=torch.int32).numpy()
    samples = helpers.build_sample_idx(lengths, lengths.argsort().astype("int32"), 4, 1, 9)
    assert len(samples) == 3
    assert torch.ones(1).cuda().device == device()
    return train(JOB)


@feature("A script's own CUDA calls and dataset helper")
def test_a_cuda_script(tmp_path):
    assert_matches(on_npu(train_as_a_cuda_script_does, tmp_path, init=False), stock())


@pytest.fixture(scope="module")
def stock_pretraining(tmp_path_factory):
    return pretrain(tmp_path_factory.mktemp("stock"), f"{PLAIN} {LLAMA}", side=on_reference)[0]


@pytest.mark.parametrize(
    "flags",
    [
        case("`pretrain()` with its default flags", "--tensor-model-parallel-size 2"),
        case("`pretrain()` with FSDP2", "--use-torch-fsdp2 --no-gradient-accumulation-fusion"),
    ],
)
def test_pretrain(tmp_path, stock_pretraining, flags):
    assert_matches(pretrain(tmp_path, f"{LLAMA} {flags}", world=2), stock_pretraining)
