"""Reference: stock Megatron, whose linears round their operands with torchao's quantisers."""

import copy
import os
import pickletools

import pytest
import torch

from tests.support import arguments, fp8, gpt, specs
from tests.support.errors import error_of
from tests.support.fp8 import RECIPES
from tests.support.fp8_jobs import DENSE, MLA, MOE, Trainer, apart, in_fp8, train
from tests.support.kernels import F32, needs_emulator, unguarded
from tests.support.rank import on_npu_side
from tests.support.ranks import on_npu, on_reference

pytestmark = [needs_emulator, pytest.mark.megatron(since="0.16")]


def each_recipe(job):
    return {recipe: train(in_fp8(job, recipe)) for recipe in RECIPES}


class Rounding(Trainer):
    """For steps of one micro-batch."""

    def __init__(self, job, recipe):
        super().__init__(job.but(spec="local"))
        self.linears = fp8.round_stock_linears(self.gpt.decoder.layers, recipe)

    def passes(self):
        for module, linear in self.linears:
            linear.start_step(module.weight)
        reports = super().passes()
        for _, linear in self.linears:
            linear.update()
        return reports


def in_float32(job):
    """Two rounding errors of bf16 would send many values to different sides of an FP8 tie."""
    job = job.but(dtype=F32, batch=1)
    if on_npu_side():
        return unguarded(each_recipe)(job)
    return {recipe: Rounding(job, recipe).record() for recipe in RECIPES} | {
        None: Trainer(job.but(spec="local")).record()
    }


def test_each_recipe_has_the_references_losses_and_gradients():
    job = DENSE.but(steps=3, optimizer={"lr": 1e-6})
    (ours,), (wanted,) = on_npu(in_float32, job), on_reference(in_float32, job)
    for recipe in RECIPES:
        assert ours[recipe]["losses"] == pytest.approx(wanted[recipe]["losses"], rel=1e-4)
        # One value on the other side of a tie would show as some 1e-3.
        assert (
            apart(ours[recipe], wanted[recipe]) < 0.01
            and apart(wanted[None], wanted[recipe]) > 0.05
        )


def counted(job):
    from npu_adapter import emulator
    from npu_adapter.ops.fallback import fallbacks

    trainer = Trainer(job)
    trainer.train_step()
    emulator.reset_usage()
    trainer.passes()
    usage = emulator.usage()
    return fp8.launched(), usage.syncs, usage.ai_cpu.total(), list(fallbacks)


@unguarded
def costs():
    job = DENSE.but(batch=3)
    found = {recipe: counted(in_fp8(job, recipe)) for recipe in RECIPES}
    ends = {"first_last_layers_bf16": True, "num_layers_at_end_in_bf16": 0}
    return found | {None: counted(job), "ends": counted(in_fp8(job, "mxfp8", **ends))}


@pytest.mark.feature("FP8 on an A5")
def test_a_weight_is_rounded_once_in_a_step_and_the_host_never_waits():
    (found,) = on_npu(costs)
    linears, batches = 8, 3
    for recipe in RECIPES:
        assert found[recipe][1:] == found[None][1:], recipe
        matmuls = found[recipe][0]["npu_quant_matmul"] + found[recipe][0]["npu_add_quant_matmul_"]
        assert matmuls == 3 * linears * batches
    assert found["delayed"][0]["npu_quant_max"] == linears * (1 + 2 * batches)
    # Attention keeps its output anyway, so the projection rounds it once for each matmul.
    assert found["mxfp8"][0]["npu_dynamic_mx_quant"] == 2 * 2 * batches
    assert found["mxfp8"][0]["npu_dynamic_mx_quant_with_dual_axis"] == 8 + (6 + 8) * batches
    assert found["ends"][0] + found["ends"][0] == found["mxfp8"][0]


FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective"}


def with_recomputation(job, recipe, ways):
    return [train(in_fp8(job, recipe, **way)) for way in ({}, *ways)]


@unguarded
def recomputed(name):
    modules = {**SELECTIVE, "recompute_modules": ["mlp", "moe"]}
    outputs = {**SELECTIVE, "recompute_modules": ["layernorm", "mla_up_proj"]}
    ours = {"recompute_norm": True, "recompute_activation_function": True}
    if name == "dense":
        return [with_recomputation(DENSE, recipe, [FULL, ours]) for recipe in ("mxfp8", "delayed")]
    up = {**SELECTIVE, "recompute_modules": ["mla_up_proj"]}
    job = specs.configured(MLA, mtp_num_layers=1)
    return [
        with_recomputation(job, "delayed", [FULL, modules, up]),
        *(with_recomputation(job, recipe, [FULL, outputs]) for recipe in RECIPES[:3]),
    ]


@pytest.mark.deterministic
@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", pytest.param("mla", marks=pytest.mark.long)])
def test_recomputation_changes_no_bit(name):
    for plain, *others in on_npu(recomputed, name)[0]:
        assert [apart(other, plain) for other in others] == [0] * len(others)


def with_recomputed_activation():
    way = {**SELECTIVE, "recompute_modules": ["moe_act"]}
    return apart(*with_recomputation(MOE.but(dtype=F32, steps=1, batch=1), "mxfp8", [way]))


@pytest.mark.slow
@pytest.mark.long
def test_the_experts_recomputed_activation_is_rounded_again():
    """In float32, since in bf16 this option changes a rounding even without FP8."""
    assert on_npu(with_recomputed_activation)[0] < 0.01


NAME = "decoder.layers.0.mlp.linear_fc2.weight"


@unguarded
def after_edits():
    """The loss after each way to change a weight, and that of a model which began so."""
    job, found = in_fp8(DENSE, "mxfp8"), []

    def halve(weight):
        with torch.no_grad():
            weight.mul_(0.5)

    def load(trainer, weight):
        trainer.gpt.load_state_dict({NAME: weight.detach() / 2}, strict=False)

    def start():
        trainer = Trainer(job)
        return trainer, trainer.gpt.get_parameter(NAME)

    trainer, weight = start()
    before = [report["loss"].item() for report in trainer.passes()]
    trainer, weight = start()
    halve(weight)
    wanted = [report["loss"].item() for report in trainer.passes()]
    trainer, weight = start()
    trainer.passes()
    weight.data.mul_(0.5)
    found.append(trainer.passes()[1]["loss"].item())
    for edit in (lambda _, weight: halve(weight), load):
        trainer, weight = start()
        inputs, edits = trainer.model_inputs, iter([lambda *_: None, edit])

        def between(rows, given=(trainer, weight), inputs=inputs, edits=edits):
            next(edits)(*given)
            return inputs(rows)

        trainer.model_inputs = between
        found.append(trainer.passes()[1]["loss"].item())
    return found, wanted[1], before[1]


def test_no_rounded_weight_outlives_an_edit_or_a_load():
    ((found, wanted, before),) = on_npu(after_edits)
    assert found == [wanted] * 3 and wanted != before


DELAYED = {"fp8_amax_history_len": 3, "fp8_amax_compute_algo": "max", "fp8_margin": 1}


@unguarded
def saved_and_resumed(folder, recipe):
    job = in_fp8(MOE, recipe, **DELAYED).but(distributed_optimizer=True)
    first = Trainer(job)
    first.run(1)
    with torch.no_grad():  # An evaluation, whose maxima no rank but this one would know.
        first.gpt(**first.model_inputs(first.micro_batches()[0]))
    first.save(folder)
    state = copy.deepcopy(first.gpt.state_dict())
    straight, second = first.record(), Trainer(job)
    second.load(folder)
    forgetful = Trainer(job)
    forgetful.load(folder)
    forgetful.gpt.load_state_dict({k: None if "_extra" in k else v for k, v in state.items()})
    return straight, second.record(), forgetful.record(), state


@unguarded
def in_bf16_on_an_a2(folder):
    os.environ.update(NPU_ADAPTER_CHIP="A2", NPU_ADAPTER_FP8_AS_BF16="1")
    job = MOE.but(distributed_optimizer=True)
    extras = {"fp8_param": True, "moe_router_padding_for_quantization": True}
    asked = specs.configured(job, fp8="hybrid", **extras).but(ddp={"fp8_param_gather": True})
    trainers = Trainer(asked), Trainer(job)
    for trainer in trainers:
        trainer.load(folder)
    return [trainer.record() for trainer in trainers]


@pytest.mark.slow
@pytest.mark.deterministic
def test_delayed_scaling_resumes_exactly_and_its_checkpoint_trains_on_an_a2(tmp_path):
    ((straight, resumed, forgetful, state),) = on_npu(saved_and_resumed, tmp_path, "delayed")
    assert apart(resumed, straight) == 0 < apart(forgetful, straight)
    entry = state["decoder.layers.0.mlp.experts.linear_fc1._extra_state"].numpy().tobytes()
    named = {name for op, name, _ in pickletools.genops(entry) if op.name == "GLOBAL"}
    assert {name for name in named if not name.endswith("_load_from_bytes")} == {
        "megatron.core.extensions.transformer_engine TEDelayedScaling",
        "transformer_engine.common.recipe Format",
        "torch._utils _rebuild_tensor_v2",
        "collections OrderedDict",
    }
    results = on_npu(in_bf16_on_an_a2, tmp_path)
    assert apart(*results[0]) == 0 and "this job asks for FP8, and trains without" in results.output
    assert results[0][0]["losses"] == pytest.approx(straight["losses"], rel=0.02)


def refusals():
    def of(**config):
        return error_of(gpt.transformer_config, specs.configured(DENSE, fp8="e4m3", **config))

    os.environ["NPU_ADAPTER_CHIP"] = "A3"
    found = {"set NPU_ADAPTER_FP8_AS_BF16=1": of()}
    fp8.as_a5()
    found |= {
        "choose mxfp8": of(fp8_recipe="custom"),
        "--fp8-dot-product-attention": of(fp8_dot_product_attention=True),
        "--no-fp8-wgrad": of(fp8_wgrad=False),
        "own linears have no FP8": of(transformer_impl="local"),
        "first / last layer": of(first_last_layers_bf16=True),
        "--fp4-format": error_of(arguments.validate, "--fp4-format e2m1"),
        "would not be sharded": error_of(arguments.validate, "--fp8-format e4m3 --use-torch-fsdp2"),
    }
    flags = "--bf16 --fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather"
    args = arguments.validate(f"{flags} --reuse-grad-buf-for-mxfp8-param-ag")
    kept = args.fp8, args.fp8_param_gather, args.reuse_grad_buf_for_mxfp8_param_ag
    return found, kept, torch.npu.is_initialized()


def test_what_is_lacking_is_refused_by_name_before_the_card_is_opened():
    ((found, kept, is_open),) = on_npu(refusals, init=False, training=True)
    assert {text: error for text, error in found.items() if text not in (error or "")} == {}
    assert kept == ("e4m3", False, False) and not is_open


def sharded_by_hand():
    from megatron.core import distributed
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

    trainer = Trainer(in_fp8(DENSE, "mxfp8"))
    wrappers = FullyShardedDataParallel, distributed.TorchFullyShardedDataParallel
    return [error_of(wrap, trainer.config, trainer.ddp_config, trainer.gpt) for wrap in wrappers]


def test_fsdp_is_refused_without_its_flag_too():
    assert ["would not be sharded" in error for error in on_npu(sharded_by_hand)[0]] == [True] * 2


def without_the_patch():
    import npu_adapter

    npu_adapter.undo("fp8")
    return error_of(Trainer, in_fp8(DENSE, "mxfp8"))


def test_with_the_patch_off_fp8_is_refused():
    assert "--fp8-format" in on_npu(without_the_patch)[0]
