"""A run that is saved and resumed in new processes repeats the uninterrupted one bit for bit."""

import pytest
import torch

from tests.support.checkpoints import (
    BY_BUCKET,
    BY_MODEL,
    FORMATS,
    HAS_OWN_WRITER,
    OFFLOAD,
    Resumable,
    assert_same,
    async_queue,
    carry_on,
    members,
    resume,
    save_midway,
    steps_in,
)
from tests.support.gpt import Job
from tests.support.ranks import RankFailure, compared_with, on_npu

PLAIN = Job(dropout=0.1, batch=2)
SHARDED = PLAIN.but(distributed_optimizer=True, dtype=torch.bfloat16)
# The scale grows before the save and again after it.
FP16 = {"dtype": torch.float16, "optimizer": {"loss_scale_window": 2}}
OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 4000}
EXPERTS = {"num_moe_experts": 2, "expert_model_parallel_size": 2, "moe_router_pre_softmax": True}
OFFLOAD_COPIES = {**OFFLOAD, "use_precision_aware_optimizer": False}


def case(name, world, job, sharding=None, slow=False):
    return pytest.param(world, job, sharding, id=name, marks=[pytest.mark.slow] * slow)


EVERY_FORMAT = [*FORMATS, "torch"]
CASES = [
    *(case(f"bf16 {name}", 2, SHARDED, name) for name in EVERY_FORMAT),
    *(
        case(f"fp16 {name}", 1, SHARDED.but(**FP16), name, slow=name != BY_BUCKET)
        for name in EVERY_FORMAT
    ),
    *(
        case(f"offload {name}", 1, SHARDED.but(optimizer=OFFLOAD), name, name != BY_MODEL)
        for name in EVERY_FORMAT
    ),
    pytest.param(
        2,
        SHARDED.but(optimizer=OFFLOAD_COPIES),
        BY_BUCKET,
        id="offload with master weights on both sides",
        marks=[pytest.mark.slow, pytest.mark.megatron(until="0.20")],
    ),
    case("overlapped fp32", 2, SHARDED.but(dtype=torch.float32, ddp=OVERLAP), BY_BUCKET),
    case("tp2 pp2", 4, SHARDED.but(tp=2, pp=2, config={"sequence_parallel": True}), slow=True),
    case("replicated fp32", 1, PLAIN),
    case("replicated fp32 torch", 1, PLAIN, "torch"),
    case("replicated fp16", 1, PLAIN.but(**FP16)),
    case("replicated fp16 torch", 1, PLAIN.but(**FP16), "torch"),
    case("replicated experts", 2, PLAIN.but(dtype=torch.bfloat16, config=EXPERTS), slow=True),
    case("experts", 2, SHARDED.but(config=EXPERTS), BY_BUCKET),
    case("experts torch", 2, SHARDED.but(config=EXPERTS), "torch", slow=True),
]


@pytest.fixture(autouse=True)
def _reference():
    compared_with("the uninterrupted run")


@pytest.mark.parametrize(("world", "job", "sharding"), CASES)
@pytest.mark.deterministic
def test_resume_is_exact(world, job, sharding, tmp_path):
    straight = on_npu(save_midway, job, tmp_path, sharding, world=world)
    resumed = on_npu(resume, job, tmp_path, sharding, world=world)
    assert_same(resumed, straight)
    assert steps_in(resumed[0]["end"]["optimizer"]) == {5}


@pytest.mark.deterministic
def test_sgd_resumes_with_its_momentum(tmp_path):
    job = PLAIN.but(optimizer={"optimizer": "sgd"})
    straight = on_npu(save_midway, job, tmp_path)
    assert straight[0]["start"]["optimizer"][0, 0, 0]["momentum_buffer"].any()
    assert_same(on_npu(resume, job, tmp_path), straight)


@pytest.mark.parametrize(
    ("job", "sharding"),
    [(SHARDED, BY_BUCKET), (SHARDED, "torch"), (PLAIN, None)],
    ids=["sharded", "gathered", "replicated"],
)
@pytest.mark.deterministic
def test_a_save_before_the_first_step_resumes(job, sharding, tmp_path):
    straight = on_npu(save_midway, job, tmp_path, sharding, 0)
    resumed = on_npu(resume, job, tmp_path, sharding)
    assert_same(resumed, straight)
    assert steps_in(resumed[0]["end"]["optimizer"]) == {2}


class Fused(Resumable):
    def build_optimizer(self):
        optimizer = super().build_optimizer()
        for group in members(optimizer)[0].optimizer.param_groups:
            group.update(fused=True, foreach=None)
        return optimizer


def resume_fused(job, folder):
    run = Fused(job)
    run.load(folder)
    steps = [state["step"] for state in members(run.optimizer)[0].optimizer.state.values()]
    assert {step.device.type for step in steps} == {"npu"}
    return carry_on(run, 2)


@pytest.mark.parametrize("job", [SHARDED, PLAIN], ids=["sharded", "replicated"])
@pytest.mark.deterministic
def test_fused_adam_resumes_with_its_steps_on_the_device(job, tmp_path):
    straight = on_npu(save_midway, job, tmp_path, None, 3, 2, Fused)
    assert_same(on_npu(resume_fused, job, tmp_path), straight)


def train_during_the_save(job, folder, persistent):
    run, saves = Resumable(job), async_queue(persistent)
    run.run(3)
    request = run.save(folder, BY_BUCKET, async_sharded_save=True)
    # The writer starts only when everything has moved on: the worst case of a race.
    result = carry_on(run, 2)
    saves.schedule_async_request(request)
    saves.close()
    return result


def save_asynchronously(job, folder):
    Resumable(job).save(folder, async_sharded_save=True)


@pytest.mark.parametrize(
    ("world", "persistent"), [(2, False), (1, True)], ids=["forked writer", "persistent worker"]
)
@pytest.mark.slow
@pytest.mark.deterministic
def test_resume_after_an_asynchronous_save(world, persistent, tmp_path):
    job = SHARDED.but(optimizer=OFFLOAD)
    if not HAS_OWN_WRITER:
        with pytest.raises(RankFailure, match="Save synchronously"):
            on_npu(save_asynchronously, job, tmp_path, world=world)
        return
    straight = on_npu(train_during_the_save, job, tmp_path, persistent, world=world)
    assert_same(on_npu(resume, job, tmp_path, BY_BUCKET, world=world), straight)
