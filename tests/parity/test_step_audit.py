"""Reference: stock Megatron on one rank, and the same job without the audit."""

import re

import pytest
import torch
import torch.distributed as dist

from tests.parity.test_gated_delta_net import JOB as DELTA_NET
from tests.parity.test_gated_delta_net import DeltaNet
from tests.parity.test_parameter_marks import GPT_OSS
from tests.parity.test_torch_fsdp2 import ShardedTrainer
from tests.support import specs
from tests.support.checkpoints import OFFLOAD, assert_same, without
from tests.support.gpt import Job, gpt_model
from tests.support.kernels import needs_emulator
from tests.support.optimizers import aware, swapping
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import layer_specs
from tests.support.tp_2d import counted_collectives, fresh, job_2d

JOB = Job(batch=2, steps=2)
HALF = JOB.but(dtype=torch.bfloat16)
SHARDED = HALF.but(distributed_optimizer=True)
HOST = {**OFFLOAD, "optimizer_offload_fraction": 1.0}
NORM = "decoder.final_layernorm.weight"
TABLE = "embedding.word_embeddings.weight"


class Tied(specs.Trainer):
    def build_gpt(self):
        options = {"share_embeddings_and_output_weights": True}
        return gpt_model(self.job, self.config, self.layer_spec(), **options)


def report_of(run):
    """What the next step raises, or nothing."""
    from npu_adapter.errors import AdapterError

    try:
        run.train_step()
    except AdapterError as error:
        return str(error)
    return ""


def same_on_all(results):
    assert all(result == results[0] for result in results)
    return results[0]


def change(run, name, how, ranks=(1,)):
    if dist.get_rank() in ranks:
        with torch.no_grad():
            how(run.gpt.get_parameter(name))


# Right jobs.


def train_each(jobs):
    """Each trained parameter is one that the audit finds in the sharded state dict."""
    from npu_adapter.patches.features.step_audit.holdings import shards_of

    results = []
    for job in jobs:
        run = fresh(job, Tied)
        weights = dict(run.gpt.named_parameters())
        assert {shard.name for shard in shards_of([run.model])} == set(weights)
        results.append((run.run(job.steps), weights, torch.npu.get_rng_state()))
    return results


def with_and_without(jobs):
    return train_each(jobs), without("step_audit", train_each, jobs)


def stock_run(job):
    return Tied(job).run(job.steps)


@pytest.mark.feature("The first step's audit")
@pytest.mark.deterministic
def test_it_changes_no_bit_of_a_right_job():
    jobs = [JOB.but(tp=2), JOB.but(pp=2), SHARDED.but(dropout=0.1)]
    (stock,) = on_reference(stock_run, JOB)
    for audited, plain in on_npu(with_and_without, jobs, world=2):
        assert_same(audited, plain)
        for run, _, _ in audited[:2]:
            assert run["grad_norms"] == pytest.approx(stock["grad_norms"], rel=1e-4)


def test_it_is_silent_on_right_layouts_and_optimizers():
    experts = specs.MODELS["moe"].but(dtype=torch.bfloat16, steps=1, spec=layer_specs()[-1])
    spread = specs.configured(experts, expert_model_parallel_size=2, moe_grouped_gemm=True)
    overlap = {"overlap_grad_reduce": True, "overlap_param_gather": True}
    jobs = [
        spread.but(distributed_optimizer=True),
        spread.but(spec="local"),
        # Two tokens leave most experts idle.
        specs.configured(experts.but(sequence=2), num_moe_experts=16),
        SHARDED.but(ddp=overlap),
        SHARDED.but(pp=2, optimizer=HOST),
        aware(SHARDED.but(tp=2), exp_avg_dtype=torch.bfloat16),
        swapping(SHARDED),
        HALF.but(tp=2, llama=False, optimizer={"lr": 0.0}),
        HALF.but(optimizer={"optimizer": "sgd", "lr": 10.0}),
        JOB.but(optimizer={"weight_decay": 100.0, "clip_grad": 0.0}),
        job_2d(2, 1, batch=2, steps=1),
    ]
    on_npu(train_each, jobs, world=2, deterministic=False)


def train_on_four_ranks():
    from megatron.core import parallel_state

    experts = specs.MODELS["moe"].but(tp=2, steps=1, groups={"expert_tensor_parallel_size": 1})
    layout = {"expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
    experts = specs.configured(experts, sequence_parallel=True, **layout)
    two = {"num_distributed_optimizer_instances": 2}
    jobs = [experts, experts.but(distributed_optimizer=True), SHARDED.but(tp=2, pp=2)]
    train_each([*jobs, job_2d(2, 2, steps=1), SHARDED.but(batch=4, ddp=two, groups=two)])
    run = fresh(JOB.but(pp=2), Tied)
    if parallel_state.is_pipeline_last_stage():
        change(run, "output_layer.weight", torch.Tensor.neg_, ranks=[3])
    return report_of(run)


@pytest.mark.slow
def test_four_ranks_are_silent_until_a_tied_copy_differs():
    report = same_on_all(on_npu(train_on_four_ranks, world=4))
    assert f"{TABLE} on ranks 0, 1: its copies have different weights" in report
    assert "output_layer.weight on ranks 2, 3: its copies have different weights" in report


class WithOddParameters(specs.Trainer):
    """Their copies all differ: one is frozen, one unused, and one by the last bit."""

    def place(self, gpt):
        gpt = super().place(gpt).to(self.job.dtype)
        for name, trains in ("frozen", False), ("unused", True):
            values = torch.full([8], float(dist.get_rank()), device=device())
            gpt.decoder.final_layernorm.register_parameter(name, torch.nn.Parameter(values, trains))
        gpt.get_parameter(NORM).detach().view(torch.int16).add_(dist.get_rank())
        return gpt


def what_is_no_breach():
    reports = [report_of(fresh(HALF, WithOddParameters))]
    run = fresh(HALF.but(tp=2), specs.Trainer)
    run.gpt.sharded_state_dict = lambda **_: 1 / 0
    reports.append(report_of(run))
    # As an adapter's wrapper may, this one lists a split weight as if it were whole.
    from megatron.core.transformer.module import MegatronModule

    run = fresh(HALF.but(tp=2), specs.Trainer)
    linear = run.gpt.decoder.layers[0].self_attention.linear_proj
    linear.sharded_state_dict = MegatronModule.sharded_state_dict.__get__(linear)
    return [*reports, report_of(run)]


def test_rounding_idle_parameters_and_an_odd_state_dict_are_no_breach():
    assert on_npu(what_is_no_breach, world=2) == [[""] * 3] * 2


# Faults of a script.


def reports_of_faults():
    reports = {}
    run = fresh(JOB, specs.Trainer)
    change(run, NORM, lambda weight: weight[-1].add_(0.01))
    reports["weights"] = report_of(run)

    run = fresh(specs.configured(SHARDED.but(tp=2), sequence_parallel=True), specs.Trainer)
    run.gpt.get_parameter("decoder.layers.0.input_layernorm.weight").sequence_parallel = False
    run.config.finalize_model_grads_func = lambda chunks, *_, **__: chunks[0].finish_grad_sync()
    reports["gradients"] = report_of(run)

    for name, is_split in (NORM, True), (TABLE, False):
        run = fresh(JOB.but(tp=2), specs.Trainer)
        run.gpt.get_parameter(name).tensor_model_parallel = is_split
        reports[name] = report_of(run)

    sgd = HALF.but(optimizer={"optimizer": "sgd"})
    for index, job in enumerate([HALF, SHARDED.but(optimizer=HOST), sgd]):
        run = fresh(job, specs.Trainer)
        change(run, NORM, torch.Tensor.neg_, ranks=[0, 1])
        reports[f"masters {index}"] = report_of(run)
    return reports


def test_a_breach_stops_all_ranks_and_names_the_parameter_and_its_ranks():
    reports = same_on_all(on_npu(reports_of_faults, world=2))
    assert all(report.endswith("NPU_ADAPTER_DISABLE=step_audit.") for report in reports.values())
    assert f"{NORM} on ranks 0, 1: its copies have different weights" in reports["weights"]
    assert f"{NORM} on ranks 0, 1: its copies have different gradients" in reports["gradients"]
    assert f"{NORM} on ranks 0, 1: the gradient norm counts it 2 times" in reports[NORM]
    assert f"{TABLE} on rank 1: the gradient norm counts it 0 times" in reports[TABLE]
    for index in range(3):
        assert re.search(f"{NORM} on rank.* master weights are stale", reports[f"masters {index}"])
    assert [len(reports[name].splitlines()) for name in ("weights", NORM, TABLE)] == [3] * 3


def miscounted_under_fsdp2():
    run = ShardedTrainer(JOB)
    run.gpt.get_parameter(NORM).shared = True
    return report_of(run)


@pytest.mark.megatron(since="0.14")
def test_it_counts_the_shards_of_fsdp2():
    _, fault, _ = same_on_all(on_npu(miscounted_under_fsdp2, world=2)).splitlines()
    assert f"{NORM} on ranks 0, 1: the gradient norm counts it 0 times" in fault


def after_skipped_steps():
    run = fresh(JOB.but(dtype=torch.float16, optimizer={"initial_loss_scale": 2.0**22}), Tied)
    change(run, NORM, torch.Tensor.neg_)
    reports = [report_of(run)]
    while not reports[-1] and len(reports) < 20:
        reports.append(report_of(run))
    return reports


def test_it_waits_for_a_step_that_fp16_does_not_skip():
    first, *_, last = same_on_all(on_npu(after_skipped_steps, world=2))
    assert not first and f"{NORM} on ranks 0, 1: its copies have different weights" in last


# Loads.


def load(run, factor=1.0):
    run.gpt.load_state_dict({NORM: run.gpt.get_parameter(NORM).detach() * factor}, strict=False)


def after_loads(folder):
    reports = {}
    for name, job in {"stale": HALF, "stale in Adam": swapping(SHARDED)}.items():
        run = fresh(job, specs.Trainer)
        run.run(2)
        load(run, -1.0)
        reports[name] = report_of(run)

    run = fresh(SHARDED, specs.Trainer)
    run.run(1)
    run.save(folder)
    run.run(2)
    run.load(folder)
    reports["resumed"] = report_of(run)
    if dist.get_rank():  # The other rank must not be left out of a collective.
        run.optimizer.reload_model_params()
    reports["on one rank"] = report_of(run) + report_of(run)
    load(run, 1.0 + dist.get_rank())
    run.optimizer.reload_model_params()
    reports["unequal"] = report_of(run)
    return reports


def test_the_first_step_after_a_load_is_audited(tmp_path):
    reports = same_on_all(on_npu(after_loads, tmp_path, world=2))
    assert reports["resumed"] == reports["on one rank"] == ""
    assert f"{NORM} on ranks 0, 1: its copies have different weights" in reports["unequal"]
    for name in "stale", "stale in Adam":
        assert re.search(f"{NORM} on rank.* master weights are stale", reports[name])


# Faults of Megatron, with their fixes off.


def report_of_each(jobs, kind=specs.Trainer):
    return [report_of(fresh(job, kind)) for job in jobs]


def without_marks():
    from megatron.core.transformer.moe.experts import SequentialMLP

    def with_own_bias(module, _, output):  # Megatron adds it in place.
        return output[0].clone(), output[1]

    split = specs.configured(GPT_OSS.but(tp=2), sequence_parallel=True)
    reports = []
    for ep in 1, 2:
        run = fresh(specs.configured(split, expert_model_parallel_size=ep), specs.Trainer)
        for experts in (m for m in run.gpt.modules() if isinstance(m, SequentialMLP)):
            for expert in experts.local_experts:
                expert.linear_fc2.register_forward_hook(with_own_bias)
        reports.append(report_of(run))
    return reports


@pytest.mark.megatron(since="0.15", until="0.18")
def test_it_catches_wrongly_marked_experts_and_sinks():
    whole, spread = same_on_all(on_npu(without, "parameter_marks", without_marks, world=2))
    assert re.search(r"experts.* on ranks 0, 1: its copies have different gradients", whole)
    assert re.search(r"linear_fc2.bias on rank 1: the gradient norm counts it 0 times", spread)
    assert re.search(r"softmax_offset on rank 1: the gradient norm counts it 0 times", spread)


@pytest.mark.megatron(since="0.16", until="0.20")
def test_it_catches_the_partial_gradient_of_a_delta_nets_norm():
    call = without, "gated_delta_net_norm", report_of_each, [DELTA_NET.but(tp=2, sequence=16)]
    (report,) = same_on_all(on_npu(*call, DeltaNet, world=2))
    assert "out_norm.weight on ranks 0, 1: its copies have different gradients" in report


def load_under_offload():
    import npu_adapter

    run = fresh(JOB.but(distributed_optimizer=True, optimizer=HOST), specs.Trainer)
    npu_adapter.undo("optimizer_offload")  # Without it, the optimizer cannot even be built.
    load(run, -1.0)
    return report_of(run)


def test_it_catches_an_offloaded_step_that_undoes_a_load():
    report = same_on_all(on_npu(load_under_offload, world=2))
    assert re.search(f"{NORM} on rank.* master weights are stale", report)


# The cost.


def costs_of_steps(job):
    """For each step, the optimizer's collectives, launches and syncs, and its peak of memory."""
    from npu_adapter import emulator

    run, costs = fresh(job, specs.Trainer), []
    for _ in range(2):
        run.model.zero_grad_buffer()
        run.forward_backward()
        emulator.reset_usage()
        resting = emulator.usage().peak_memory
        with counted_collectives() as calls:
            run.optimizer.step()
        used = emulator.usage()
        costs.append((len(calls), used.launches, used.syncs.total(), used.peak_memory - resting))
    return costs


def costs_with_and_without(jobs):
    return [[*map(costs_of_steps, jobs)], without("step_audit", list, map(costs_of_steps, jobs))]


@needs_emulator
def test_it_costs_a_few_collectives_and_nothing_at_later_steps():
    jobs = [HALF, specs.configured(HALF.but(vocabulary=2**14), num_layers=8)]
    audited, plain = on_npu(without, "kernel_guard", costs_with_and_without, jobs, world=2)[0]
    for (first, later), (plain_first, plain_later) in zip(audited, plain, strict=True):
        assert later == plain_later
        assert 0 < first[0] - plain_first[0] <= 8
        assert first[3] - plain_first[3] < 2**20


def two_jobs_of_one_rank():
    """Each has other weights, and only one steps."""
    from megatron.core import process_groups_config
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    run = fresh(JOB, specs.Trainer)
    groups = process_groups_config.ProcessGroupCollection.use_mpu_process_groups()
    groups.dp_cp = groups.intra_dp_cp = groups.mp
    settings = {"pg_collection": groups, "use_gloo_process_groups": False}
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3), [run.model], **settings)
    change(run, NORM, torch.Tensor.neg_)
    run.forward_backward()
    return dist.get_rank() == 0 or optimizer.step()[0]


@pytest.mark.megatron(since="0.15")
def test_an_optimizer_with_its_own_groups_is_audited_within_them():
    assert on_npu(two_jobs_of_one_rank, world=2) == [True, True]
