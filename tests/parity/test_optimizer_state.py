"""Reference: the uninterrupted run, and what stock Megatron saves."""

import copy

import pytest
import torch

from tests.support.checkpoints import (
    BY_MODEL,
    OFFLOAD,
    RELEASE,
    Resumable,
    assert_same,
    carry_on,
    failure_of,
    members,
    optimizer_state,
    resume,
    resume_in_place,
    save_midway,
    steps_in,
    without,
)
from tests.support.errors import error_of
from tests.support.gpt import Job, start_megatron, transformer_config
from tests.support.pretrain import LLAMA, pretrain_here
from tests.support.rank import device
from tests.support.ranks import RankFailure, compared_with, on_npu, on_reference

REPLICATED = Job(batch=1, dtype=torch.bfloat16)
SHARDED = REPLICATED.but(distributed_optimizer=True)
FP32 = Job(batch=1)
EACH_KIND = pytest.mark.parametrize(
    "job", [SHARDED, REPLICATED, FP32], ids=["sharded", "replicated", "fp32"]
)


def groups_of(state):
    return state.get("optimizer", state)["param_groups"]


def what_is_saved(job):
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    run = Resumable(job)
    run.run(2)
    entries = nested_values(run.sharded_state()["optimizer"])
    tensors = {(e.key, tuple(e.data.shape)) for e in entries if hasattr(e, "key")}
    return tensors, groups_of(run.optimizer.state_dict())


@pytest.mark.parametrize("job", [SHARDED, REPLICATED], ids=["sharded", "replicated"])
def test_what_is_saved_is_what_stock_megatron_saves(job):
    ((tensors, groups),) = on_npu(what_is_saved, job)
    ((stock_tensors, stock_groups),) = on_reference(what_is_saved, job)
    assert tensors == stock_tensors and tensors
    for group, stock in zip(groups, stock_groups, strict=True):
        assert set(group) - set(stock) <= {"bias_correction"}
        assert {key: group[key] for key in stock} == stock


@pytest.mark.deterministic
def test_on_a_new_process_resumes_and_off_it_cannot(tmp_path):
    compared_with("the uninterrupted run")
    straight = on_npu(save_midway, SHARDED, tmp_path)
    assert_same(on_npu(resume, SHARDED, tmp_path), straight)
    with pytest.raises(RankFailure, match="AssertionError") as failure:
        on_npu(without, "optimizer_state", resume, SHARDED, tmp_path)
    assert "assert len(steps) == 1" in failure.value.errors[0]


def step_after_reloading():
    run = Resumable(SHARDED)
    run.run(2)
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    run.run(1)
    state = optimizer_state(run.optimizer)
    return steps_in(state), sum("step" in entry for entry in state.values())


def test_off_one_step_counts_once_for_each_parameter():
    ((steps, parameters),) = on_npu(step_after_reloading)
    assert steps == {3}
    on_torchs_adam = without, "optimizer_step", step_after_reloading
    assert on_npu(without, "optimizer_state", *on_torchs_adam)[0][0] == {2 + parameters}


def reload_in_the_same_process(folder):
    run = Resumable(SHARDED)
    run.run(1)
    run.save(folder, BY_MODEL)
    return error_of(run.load, folder, BY_MODEL)


def test_off_the_step_is_taken_for_a_shard(tmp_path):
    (error,) = on_npu(without, "optimizer_state", reload_in_the_same_process, tmp_path)
    assert error == ("KeyError: 'step'" if RELEASE < (0, 21) else None)


class Twins(Resumable):
    """Two groups that differ only in their learning rates, as a max_lr override makes them."""

    def build_optimizer(self):
        optimizer = super().build_optimizer()
        for group, rate in zip(optimizer.param_groups, (1e-3, 5e-5), strict=True):
            group.update(wd_mult=1.0, max_lr=rate, lr=rate)
        return optimizer


def reverse(state):
    groups_of(state).reverse()
    state.get("fp32_from_fp16_params", []).reverse()


def rename_as_nemo_does(groups):
    for group in groups:
        for key in {"wd_mult", "lr_mult"} & set(group):
            group[f"pre_{key}"] = group.pop(key)


def load_groups(job, trainer):
    """Load each rewriting of the saved groups over changed settings. Return the wrong outcomes."""
    run = trainer(job)
    run.run(1)
    for number, group in enumerate(run.optimizer.param_groups):
        group["weight_decay"] = 0.25 + number
    saved, expected = copy.deepcopy(run.optimizer.state_dict()), optimizer_state(run.optimizer)
    rewritings = {
        "as saved": lambda state: None,
        "reversed": reverse,
        "saved by NeMo": lambda state: (reverse(state), rename_as_nemo_does(groups_of(state))),
        "loaded by NeMo": lambda state: rename_as_nemo_does(run.optimizer.param_groups),
    }
    faults = {}
    for name, rewrite in rewritings.items():
        rewrite(state := copy.deepcopy(saved))
        for group in run.optimizer.param_groups:
            group.update(lr=9.0, weight_decay=9.0)
        spellings = [{key for key in g if "_mult" in key} for g in run.optimizer.param_groups]
        fault = error_of(run.optimizer.load_state_dict, state)
        fault = fault or error_of(assert_same, optimizer_state(run.optimizer), expected)
        if spellings != [{key for key in g if "_mult" in key} for g in run.optimizer.param_groups]:
            fault = fault or "the scheduler's keys were renamed"
        if fault:
            faults[name] = fault
    return faults


@EACH_KIND
@pytest.mark.parametrize("trainer", [Resumable, Twins], ids=["distinct keys", "equal keys"])
def test_groups_match_by_identity(job, trainer):
    assert on_npu(load_groups, job, trainer) == [{}]


def test_off_groups_get_each_others_settings():
    (faults,) = on_npu(without, "optimizer_state", load_groups, SHARDED, Twins)
    assert "saved by NeMo" in faults
    assert ("as saved" in faults) == ((0, 14) <= RELEASE <= (0, 18))


def resume_with_a_new_peak_rate():
    run = Twins(SHARDED)
    saved = copy.deepcopy(run.optimizer.state_dict())
    for group in run.optimizer.param_groups:
        group.update(lr=0.0, max_lr=group["max_lr"] * 3)
    run.optimizer.load_state_dict(saved)
    return [group["lr"] for group in run.optimizer.param_groups]


def test_groups_that_nothing_tells_apart_go_in_order():
    assert on_npu(resume_with_a_new_peak_rate) == [[1e-3, 5e-5]]


def load_steps(job):
    """Return the counters after loading each spelling of step 7, and one more step."""
    run = Resumable(job)
    run.run(1)
    saved = copy.deepcopy(run.optimizer.state_dict())
    for state in saved.get("optimizer", saved).get("state", {}).values():
        del state["step"]
    outcomes = []
    for steps in ([7, 7], [7.0, 7.0], [torch.tensor(7.0)] * 2, [None, 7], [7, 2], [None, None]):
        state = copy.deepcopy(saved)
        for group, step in zip(groups_of(state), steps, strict=True):
            group.pop("step", None)
            group.update({} if step is None else {"step": step})
        failure = failure_of(run.optimizer.load_state_dict, state)
        run.run(1)
        outcomes.append(failure or steps_in(optimizer_state(run.optimizer)))
    return outcomes


@EACH_KIND
def test_a_step_count_in_the_groups_is_read_however_it_was_saved(job):
    ((*outcomes, without_any),) = on_npu(load_steps, job)
    assert outcomes == [{8}] * 5
    assert "holds no step count" in without_any


def resume_without_a_step_count(job, folder):
    from megatron.core import dist_checkpointing

    run, sharding = Resumable(job), BY_MODEL if job.distributed_optimizer else None
    run.run(3)
    state = run.sharded_state(sharding, False)
    inner = state["optimizer"].get("optimizer", state["optimizer"])
    inner.get("state", {}).pop("common_step", None)
    for group in inner["param_groups"]:
        group.pop("step", None)
    dist_checkpointing.save({**state, "iteration": 3}, str(folder))
    expected = carry_on(run, 2)
    loaded = dist_checkpointing.load(run.sharded_state(sharding, True), str(folder))
    run.gpt.load_state_dict(loaded["model"])
    run.optimizer.load_state_dict(loaded["optimizer"])
    run.step = 3
    return carry_on(run, 2), expected


@EACH_KIND
@pytest.mark.deterministic
def test_a_missing_step_count_is_taken_from_the_iteration(job, tmp_path):
    assert_same(*on_npu(resume_without_a_step_count, job, tmp_path)[0])


def resume_the_loss_scale_under_fsdp(folder):
    """Return the scaler's state after loading a checkpoint with it, and one without."""
    from megatron.training import checkpointing, training

    found = []

    def experiment(_, model, optimizer, scheduler, *args, **kwargs):
        (member,) = members(optimizer)
        scaler = member.grad_scaler

        def set_scale(scale, steps):
            state = {"scale": torch.tensor([scale]), "growth_tracker": steps}
            scaler.load_state_dict({**state, "hysteresis_tracker": 1})

        for is_saved in (True, False):
            set_scale(64.0, 5)
            member.grad_scaler = scaler if is_saved else None
            checkpointing.save_checkpoint(1, model, optimizer, scheduler, 0)
            member.grad_scaler = scaler
            set_scale(2.0, 0)
            resume_in_place(model, optimizer, scheduler)
            found.append((scaler.scale.item(), scaler.state_dict()["growth_tracker"]))
        raise SystemExit(0)

    training.save_checkpoint = experiment
    flags = f"""--use-megatron-fsdp --ckpt-format fsdp_dtensor --use-distributed-optimizer --fp16
        --data-parallel-sharding-strategy optim_grads_params --initial-loss-scale 8 {LLAMA}
        --num-layers 1 --save {folder}/saved --load {folder}/saved --save-interval 1"""
    if RELEASE >= (0, 21):
        flags += " --megatron-fsdp-main-grads-dtype fp32"
    pretrain_here(folder, flags.split())
    return found


@pytest.mark.megatron(since="0.17", training=True)
def test_fsdp_dtensor_keeps_the_loss_scale(tmp_path):
    (found,) = on_npu(resume_the_loss_scale_under_fsdp, tmp_path, init=False, training=True)
    assert found == [(64, 5), (2, 0)]


def load_with_other_kernel_settings():
    run = Resumable(SHARDED)
    saved = copy.deepcopy(run.optimizer.state_dict())
    for group in groups_of(saved):
        group.update(fused=True, capturable=True)
    run.optimizer.load_state_dict(saved)
    return {group["capturable"] for group in run.optimizer.param_groups}


def test_how_the_saving_job_ran_adam_is_not_loaded():
    assert on_npu(load_with_other_kernel_settings) == [{False}]


def offloaded_state_after_a_load(folder):
    # Until 0.21, the master weights may also be kept on the device.
    run = Resumable(
        SHARDED.but(optimizer={**OFFLOAD, "use_precision_aware_optimizer": RELEASE >= (0, 21)})
    )
    if not folder.exists():
        run.run(1)
        return run.save(folder)
    generator = torch.npu.get_rng_state()
    run.load(folder)
    assert torch.equal(torch.npu.get_rng_state(), generator)
    carry_on(run, 1)
    parts = members(run.optimizer)[0].optimizer.sub_optimizers
    return {(p.device.type, s["exp_avg"].device.type) for o in parts for p, s in o.state.items()}


def test_offloaded_state_stays_on_its_side_and_loading_draws_no_numbers(tmp_path):
    on_npu(offloaded_state_after_a_load, tmp_path / "saved")
    (places,) = on_npu(offloaded_state_after_a_load, tmp_path / "saved")
    assert places == {("cpu", "cpu"), ("npu", "npu")}


def reload_a_model_smaller_than_its_padding(filename):
    from megatron.core import distributed
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    start_megatron()
    layer = torch.nn.Linear(2, 2, bias=False, device=device())
    sharding = distributed.DistributedDataParallelConfig(use_distributed_optimizer=True)
    model = distributed.DistributedDataParallel(transformer_config(FP32), sharding, layer)
    config = OptimizerConfig(lr=0.1, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(config, [model])
    saved = optimizer.state_dict()
    groups_of(saved)[0]["step"] = 4
    optimizer.save_parameter_state(filename)
    optimizer.load_state_dict(saved)
    optimizer.load_parameter_state(filename)
    return steps_in(optimizer_state(optimizer))


def test_a_rank_that_holds_only_padding(tmp_path):
    steps = on_npu(reload_a_model_smaller_than_its_padding, str(tmp_path / "state.pt"), world=2)
    assert steps == [{4}, set()]
