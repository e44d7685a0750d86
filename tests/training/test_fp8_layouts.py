"""FP8 under each layout, against the same recipe on data-parallel ranks."""

import pytest
import torch

from tests.support import fp8, overlap, specs
from tests.support.context_parallel import cut_batch
from tests.support.fp8_jobs import DENSE, MOE, Trainer, apart, in_fp8, train
from tests.support.kernels import F32, needs_emulator, unguarded
from tests.support.ranks import on_npu

pytestmark = [needs_emulator, pytest.mark.megatron(since="0.16"), pytest.mark.slow]
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
# Without a step in between, both steps' gradients are comparable.
STILL = MOE.but(dtype=F32, optimizer={"lr": 0.0})
LAYOUTS = {
    "tp": specs.configured(STILL.but(tp=2), sequence_parallel=True, **FULL),
    "pp": STILL.but(pp=2),
    "ep": specs.configured(STILL, expert_model_parallel_size=2),
    "cp": specs.configured(STILL, context_parallel_size=2),
}
SOME = ["mxfp8", *(pytest.param(name, marks=pytest.mark.long) for name in fp8.RECIPES[1:])]


class Cutting(Trainer):
    def model_inputs(self, rows):
        inputs = super().model_inputs(rows)
        if self.config.context_parallel_size == 1:
            return inputs
        cut = cut_batch({"tokens": inputs.pop("input_ids"), **inputs})
        return {name: cut[name] for name in inputs} | {"input_ids": cut["tokens"]}

    def loss(self, token_losses):
        # Megatron multiplies it by the group's size, expecting a share of the mean.
        mean, report = super().loss(token_losses)
        return mean / self.config.context_parallel_size, report


@unguarded
def in_each_layout(recipe):
    from npu_adapter import emulator

    found = {}
    for name, job in {"dp": STILL, **LAYOUTS}.items():
        emulator.reset_usage()
        run = Cutting(in_fp8(job, recipe)).run(job.steps)
        found[name] = run, fp8.launched()["npu_quant_matmul"]
    return found


@pytest.mark.parametrize("recipe", SOME)
def test_each_layout_trains_as_data_parallel_ranks(recipe):
    # MX blocks along the width are the same in every layout, and so is the forward pass.
    losses, norms = (1e-5, 1e-3) if recipe == "mxfp8" else (1e-2, 0.05)
    for found in on_npu(in_each_layout, recipe, world=2):
        wanted = found.pop("dp")[0]
        for name, (run, matmuls) in found.items():
            assert matmuls, name
            assert run["losses"] == pytest.approx(wanted["losses"], rel=losses), name
            assert run["grad_norms"] == pytest.approx(wanted["grad_norms"], rel=norms), name


OVERLAP = {"overlap_grad_reduce": True, "overlap_param_gather": True, "bucket_size": 4000}
OFFLOAD = {
    "fine_grained_activation_offloading": True,
    "offload_modules": ["qkv_linear", "core_attn", "attn_proj", "expert_fc1", "moe_act"],
    "min_offloaded_tensor_size": 64,
}


@unguarded
def with_each_overlap(recipe, folder):
    job = in_fp8(MOE, recipe, expert_model_parallel_size=2)
    job = job.but(distributed_optimizer=True, batch=4, steps=3, optimizer={"clip_grad": 0})
    gathering = specs.configured(job, fp8_param=True).but(ddp=OVERLAP | {"fp8_param_gather": True})
    found = [Trainer(each).run(3)["losses"] for each in (job, gathering)]
    found.append(Trainer(specs.configured(job, **OFFLOAD)).run(3)["losses"])
    first, second = Trainer(job), Trainer(job)
    start = first.run(1)["losses"]
    first.save(folder)
    second.load(folder)
    return [*found, start + second.run(2)["losses"]]


@pytest.mark.deterministic
@pytest.mark.long
@pytest.mark.parametrize("recipe", ["delayed", "mxfp8"])
def test_an_overlapped_gather_offloading_and_a_resume_change_no_bit(recipe, tmp_path):
    for plain, *others in on_npu(with_each_overlap, recipe, tmp_path, world=2):
        assert others == [plain] * 3


@unguarded
def with_delayed_weight_gradients(recipe):
    job = in_fp8(MOE.but(batch=4), recipe, expert_model_parallel_size=2)
    job = specs.configured(job, overlap_moe_expert_parallel_comm=True)
    runs = overlap.train_each([job, specs.configured(job, delay_wgrad_compute=True)])
    return [{"gradients": run["gradients"]} for run in runs], fp8.launched()


@pytest.mark.long
@pytest.mark.deterministic
@pytest.mark.parametrize("recipe", ["blockwise", "delayed"])
def test_delayed_weight_gradients_change_no_bit(recipe):
    for runs, launched in on_npu(with_delayed_weight_gradients, recipe, world=2):
        assert apart(*runs) == 0 and launched["npu_quant_matmul"]


OTHERS = {
    "biases and fp16": DENSE.but(llama=False, dtype=torch.float16),
    "sequential experts": specs.configured(MOE, moe_grouped_gemm=False),
    "experts' biases": specs.configured(
        MOE, add_bias_linear=True, moe_shared_expert_intermediate_size=None
    ),
    "padded routes": MOE,
}


def in_both_precisions():
    found = {}
    for name, job in OTHERS.items():
        padding = {"moe_router_padding_for_quantization": True} if "padded" in name else {}
        job = job.but(steps=1)
        found[name] = apart(train(in_fp8(job, "mxfp8", **padding)), train(job))
    return found


@pytest.mark.long
def test_other_models_stay_as_near_to_half_precision_as_fp8_allows():
    (found,) = on_npu(in_both_precisions)
    assert all(0.02 < distance < 0.35 for distance in found.values()), found
