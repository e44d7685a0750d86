"""Each planted fault is named at its own place, in bf16 on two ranks, with the guards off.

The first side is stock Megatron on one rank.
"""

# ruff: noqa: E501

import contextlib
import dataclasses
import functools
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support import faults, random_batches
from tests.support.differential import Case
from tests.support.faults import ADD, ATTENTION, BY_MAP, called_with, last_row_dropped, scaled
from tests.support.recording import compared, record_ours, record_stock

pytestmark = [pytest.mark.slow, pytest.mark.long]

FUSED = {"apply_rope_fusion": True, "gradient_accumulation_fusion": True}
LLAMA = Case(dtype=torch.bfloat16, micro_batch=2, ours=FUSED)
EXPERTS = {"moe_grouped_gemm": True, "moe_permute_fusion": True}
STOCK = {
    "llama": LLAMA,
    "gpt": dataclasses.replace(LLAMA, model="gpt", tied=True, batches="documents"),
    "moe": dataclasses.replace(
        LLAMA,
        model="moe",
        layout="ep",
        ours={**FUSED, **EXPERTS, "moe_token_dispatcher_type": "alltoall"},
    ),
}


@contextlib.contextmanager
def in_kernel(operator, fault, layer, trainer):
    """Only while that layer runs, in either direction, or always if it is None."""
    running = [layer is None]

    def switch(state, tensor, on_its_gradient):
        running[0] = state
        tensor.register_hook(lambda _: running.__setitem__(0, on_its_gradient))

    for each in trainer.gpt.decoder.layers:
        if each.layer_number - 1 == layer:
            each.register_forward_pre_hook(
                lambda _, args, kwargs: switch(True, kwargs["hidden_states"], False),
                with_kwargs=True,
            )
            each.register_forward_hook(lambda _, args, output: switch(False, output[0], True))

    def sometimes(kernel, *args, **kwargs):
        return fault(kernel, *args, **kwargs) if running[0] else kernel(*args, **kwargs)

    with faults.planted(operator, sometimes):
        yield


def kernel(operator, fault, layer=None):
    return functools.partial(in_kernel, operator, fault, layer)


def first_layers_gradient(trainer):
    """As in a report from Ascend cards: the loss and the last layer's gradient are right."""

    def hook(module, args, output):
        output[0].register_hook(lambda gradient: gradient * 1.5)

    trainer.gpt.decoder.layers[0].self_attention.linear_qkv.register_forward_hook(hook)
    return contextlib.nullcontext()


def between_layers(trainer):
    def hook(module, args, output):
        output[0].register_hook(lambda gradient: gradient * 0.95)

    trainer.gpt.decoder.layers[0].register_forward_hook(hook)
    return contextlib.nullcontext()


def in_data(name, change):
    def plant(trainer):
        def changed(kind, seed):
            found = sample(kind, seed)
            if seed == 3:
                found[name] = change(found[name].clone())
            return found

        sample = random_batches.sample
        return mock.patch.object(random_batches, "sample", changed)

    return plant


def at_five(change):
    return lambda x: torch.cat([x[:5], change(x[5:6]), x[6:]])


def one_weight(trainer):
    trainer.gpt.decoder.layers[1].mlp.linear_fc2.weight.detach().mul_(1.01)
    trainer.optimizer.reload_model_params()
    return contextlib.nullcontext()


def without(path):
    return lambda trainer: mock.patch(path, lambda *args, **kwargs: None)


def not_reduced(trainer):
    buckets = type(trainer.model.bucket_groups[0])
    return mock.patch.object(buckets, "start_grad_sync", lambda *args, **kwargs: None)


def row_not_summed(trainer):
    @contextlib.contextmanager
    def during_forward():
        with mock.patch.object(dist, "all_reduce", lambda *args, **kwargs: None):
            yield

    linear = trainer.gpt.decoder.layers[1].mlp.linear_fc2
    return mock.patch.object(linear, "forward", during_forward()(linear.forward))


def loss_weighted_wrongly(trainer):
    loss = trainer.loss
    return mock.patch.object(trainer, "loss", lambda losses: loss(losses * 2))


def not_zeroed(trainer):
    return mock.patch.object(type(trainer.model.buffers[0]), "reset", lambda self: None)


def not_copied_back(trainer):
    inner = getattr(trainer.optimizer, "chained_optimizers", [trainer.optimizer])[0]
    return mock.patch.object(inner, "_copy_main_params_to_model_params", lambda: None)


def other_experts(trainer):
    router = trainer.gpt.decoder.layers[1].mlp.router
    routing = router.routing
    return mock.patch.object(router, "routing", lambda x, *a, **k: routing(-x, *a, **k))


class Planted(NamedTuple):
    stage: str
    module: str
    says: str  # Part of its patches, or of its description.
    fault: object = None
    model: str = "llama"
    changes: dict = {}  # noqa: RUF012
    step: int | None = 1


def flag(**settings):
    return {"changes": {"ours": FUSED | settings}}


def under(layout, **changes):
    return {"changes": {"layout": layout, **changes}}


L0, L1, CORE = "decoder.layers.0", "decoder.layers.1", "self_attention.core_attention"
FINAL = "megatron.core.distributed.finalize_model_grads"
ADAM = {name: faults.FAULTS["_fused_adamw_", name][1] for name in ("rate of 5%", "moments")}
P = Planted
# fmt: off
PLANTED = {
    # Kernels, forward
    "norm": P("forward", f"{L1}.input_layernorm", "norm", kernel("npu_rms_norm", scaled(0), 1), **under("sp", spec="local")),
    "rope": P("forward", f"{L1}.self_attention", "rope", kernel("npu_rotary_mul", scaled(), 1), **under("tp")),
    "attention": P("forward", f"{L1}.{CORE}", "attention", kernel(ATTENTION, scaled(0), 1), **under("pp")),
    "attention's last row": P("forward", f"{L0}.{CORE}", "attention", kernel(ATTENTION, last_row_dropped(0), 0)),
    "attention's mask": P("forward", f"{L0}.{CORE}", "attention", kernel(ATTENTION, called_with(atten_mask=None), 0)),
    "swiglu": P("forward", f"{L1}.mlp", "swiglu", kernel("npu_swiglu", scaled(), 1), **under("ulysses")),
    "gelu": P("forward", f"{L0}.mlp", "gelu", kernel("npu_gelu", scaled(), 0), "gpt"),
    "experts": P("forward", f"{L1}.mlp", "grouped_matmul", kernel("npu_grouped_matmul", scaled(0), 1), "moe"),
    "permutation": P("forward", f"{L0}.mlp", "token_permute", kernel(BY_MAP, last_row_dropped(0), 0), "moe"),
    "router": P("forward", f"{L1}.mlp.router", "choices", other_experts, "moe"),
    # Kernels, backward
    "norm's gradient": P("backward", f"{L1}.mlp.linear_fc1", "norm", kernel("npu_rms_norm_backward", scaled(0), 1)),
    "rope's gradient": P("backward", f"{L0}.self_attention", "rope", kernel("npu_rotary_mul_backward", scaled(0), 0)),
    "queries' gradient": P("backward", f"{L0}.{CORE}", "query", kernel(f"{ATTENTION}_grad", scaled(0), 0), **under("ring")),
    "swiglu's gradient": P("backward", f"{L0}.mlp", "swiglu", kernel("npu_swiglu_backward", scaled(), 0), **under("sp")),
    "first layer's gradient": P("backward", f"{L0}.self_attention", "larger", first_layers_gradient),
    "gradient between layers": P("backward", L0, "of its output", between_layers),
    "gamma's gradient": P("gradients", f"{L1}.pre_mlp_layernorm", "norm", kernel("npu_rms_norm_backward", faults.result_changed(lambda x: x.mul_(1.1), 1), 1)),
    "accumulation": P("gradients", f"{L0}.self_attention.linear_qkv", "grad_accumulation", kernel(ADD, faults.FAULTS[ADD, "5%"][1], 0)),
    # Flags, data and weights
    "epsilon": P("config", "config", "layernorm_epsilon", step=None, **flag(layernorm_epsilon=1e-6)),
    "clipping": P("config", "config", "clip_grad", step=None, changes={"optimizer": {"clip_grad": 0.5}}),
    "window": P("data", "data", "window", changes={"window": 4}),
    "token": P("data", "data", "tokens differ, first at token 21 of micro-batch 0 on data-parallel rank 1", in_data("tokens", at_five(lambda x: (x + 1) % 64))),
    "label": P("data", "data", "label differs at 1 of", in_data("labels", at_five(lambda x: (x + 1) % 64)), **under("pp")),
    "loss mask": P("data", "data", "loss mask differs at 1 of", in_data("loss_mask", at_five(torch.zeros_like)), **under("ring")),
    "position": P("data", "data", "position", in_data("position_ids", at_five(lambda x: x + 1)), "gpt"),
    "weight": P("weights", f"{L1}.mlp.linear_fc2", "--load", one_weight),
    # Reductions
    "loss's mean": P("backward", "loss", "weight is 100% larger", loss_weighted_wrongly),
    "tensor-parallel sum": P("forward", f"{L1}.mlp.linear_fc2", "hccl", row_not_summed, **under("tp")),
    "data-parallel sum": P("gradients", "output_layer", "hccl", not_reduced),
    "norms' sum": P("gradients", "decoder.final_layernorm", "parameter_marks", without(f"{FINAL}._allreduce_non_tensor_model_parallel_grads"), **under("sp")),
    "tied embedding's sum": P("gradients", "embedding.word_embeddings", "hccl", without(f"{FINAL}._allreduce_word_embedding_grads"), "gpt", **under("pp")),
    # The optimizer
    "gradient norm": P("optimizer", "optimizer", "gradient norm", kernel("_foreach_norm", lambda k, *a, **o: [n * 1.05 for n in k(*a, **o)])),
    "learning rate": P("optimizer", "optimizer", "optimizer_step", kernel("_fused_adamw_", ADAM["rate of 5%"]), **under("dp", wrapper="distributed optimizer")),
    "moments": P("optimizer", "optimizer", "update", kernel("_fused_adamw_", ADAM["moments"]), step=2),
    "copy to the model": P("optimizer", "optimizer", "did not reach", not_copied_back, step=2),
    "old gradients": P("gradients", "output_layer", "gradient of", not_zeroed, step=2),
}
# fmt: on
RIGHT = {f"right {model}": P("", "", "", model=model) for model in STOCK}


def plant(name, trainer):
    return PLANTED[name].fault(trainer)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    stock, runs = record_stock(folder, STOCK), []
    for name, planted in (PLANTED | RIGHT).items():
        case = dataclasses.replace(STOCK[planted.model], **planted.changes)
        fault = planted.fault and functools.partial(plant, name)
        runs.append((folder / name, stock[planted.model], case, fault))
    errors = record_ours(runs, disable=["kernel_guard", "step_audit"])

    def sides(name):
        assert folder / name not in errors, errors[folder / name]
        return stock[(PLANTED | RIGHT)[name].model], folder / name

    return sides


@pytest.mark.parametrize("name", RIGHT)
def test_without_a_fault_they_agree(name, recorded):
    assert compared(*recorded(name))["first"] is None


@pytest.mark.parametrize("name", PLANTED)
def test_a_fault_is_named_at_its_place(name, recorded):
    report, planted = compared(*recorded(name)), PLANTED[name]
    first = report["first"]
    assert not report["agree"]
    assert (first["stage"], first["module"], first["step"]) == (*planted[:2], planted.step), first
    assert planted.says in f"{first['patches']} {first['detail']} {first['advice']}"


def test_the_loss_agrees_while_the_first_layers_gradient_does_not(recorded):
    from npu_adapter.comparing.files import Record

    sides = recorded("first layer's gradient")
    losses = [Record(s).step(0).field("loss:output forward").values[:, 0].mean() for s in sides]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)
    differences = compared(*sides)["differences"]
    assert {(d["module"][: len(L0)], d["direction"]) for d in differences} == {(L0, "backward")}
