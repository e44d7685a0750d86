"""Hooks on every module and parameter have the effect that they have under stock Megatron."""

import zlib

import pytest
import torch

from tests.support import specs
from tests.support.optimizers import fresh
from tests.support.rank import on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import layer_specs

RECOMPUTED = {"recompute_activation_function": True, "recompute_norm": True}
FUSED = {"gradient_accumulation_fusion": True, "moe_permute_fusion": True}
ALL_GATHER = specs.configured(specs.MODELS["moe"], moe_token_dispatcher_type="allgather")
JOBS = {"gpt": specs.MODELS["gpt"], "moe": specs.MODELS["moe"], "allgather": ALL_GATHER}
# In the other modules, the TransformerEngine spec has a norm before the first operation.
SAME_INPUTS = ("linear_fc2", "linear_proj", "experts", "router", "output_layer")
SAME_OUTPUTS = (*SAME_INPUTS, "word_embeddings", "linear_qkv", "linear_fc1", "self_attention")
FUSED_NORMS = {
    "self_attention.linear_qkv": "input_layernorm",
    "mlp.linear_fc1": "pre_mlp_layernorm",
}


def pattern(name, like):
    """Differs from row to row, so that their order counts."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return (torch.rand(like.shape, generator=generator) + 0.5).to(like.device)


def floats(values):
    values = values if isinstance(values, tuple) else (values,)
    return [x for x in values[:1] if torch.is_tensor(x) and x.is_floating_point()]


def local_name(name):
    for fused, alone in FUSED_NORMS.items():
        name = name.replace(f"{fused}.layer_norm_", f"{alone}.")
    return name


class Hooked(specs.Trainer):
    """Keeps what modules take and return, and adds it to the loss once the forward pass is over."""

    def hook(self, everywhere):
        self.kept = []

        def keep(name, values):
            self.kept += [(name, x) for x in floats(values)]

        for name, module in self.gpt.named_modules():
            if not everywhere and ".experts." in name:
                continue  # One module for all experts has other names than one for each.
            if everywhere or name.endswith(SAME_INPUTS):
                module.register_forward_pre_hook(lambda _, x, name=name: keep(f"{name} in", x))
            # Stock Megatron's loss overwrites the logits.
            if name != "output_layer" and (everywhere or name.endswith(SAME_OUTPUTS)):
                module.register_forward_hook(lambda _, x, y, name=name: keep(name, y))

    def scale_gradients(self):
        """A linear's weight has no gradient to show under accumulation fusion, on a GPU too."""
        for name, parameter in self.gpt.named_parameters():
            if ".experts." not in name and (parameter.dim() == 1 or "embedding" in name):
                factors = pattern(local_name(name), parameter)
                parameter.register_hook(lambda gradient, factors=factors: gradient * factors)

    def loss(self, token_losses):
        kept, self.kept = self.kept, []
        penalty = sum((x.square() * pattern(name, x)).sum() / 512 for name, x in kept)
        return super().loss(token_losses + penalty)


def hooked_steps(cases):
    found = []
    for job, module_hooks, settings in cases:
        job = specs.configured(job, **settings) if on_npu_side() else job.but(spec="local")
        run = fresh(job, Hooked)
        run.kept = []
        run.scale_gradients()
        if module_hooks:
            run.hook(everywhere=module_hooks == "all")
        numbers = run.run(2)
        shared = [(n, p) for n, p in run.gpt.named_parameters() if ".experts." not in n]
        found.append({**numbers, **{local_name(n): p.main_grad.clone() for n, p in shared}})
    return found


@pytest.mark.parametrize("spec", layer_specs())
def test_fast_paths_are_invisible(spec):
    settings = {**RECOMPUTED, **FUSED, "moe_grouped_gemm": spec == "te"}
    module_hooks = "all" if spec == "local" else "those that both specs have"
    cases = [(job.but(spec=spec), module_hooks, settings) for job in JOBS.values()]
    cases.append((JOBS["gpt"].but(spec=spec), None, settings))  # Here results are freed.
    found, stock = on_npu(hooked_steps, cases)[0], on_reference(hooked_steps, cases)[0]
    torch.testing.assert_close(found, stock, rtol=1e-3, atol=1e-5)


def differentiated(job):
    """``autograd.grad`` returns the table's gradient, and adds nothing to its ``main_grad``."""
    run = specs.Trainer(job)
    table = run.gpt.embedding.word_embeddings.weight
    loss = run.model(**run.model_inputs(run.micro_batches()[0])).mean()
    return *torch.autograd.grad(loss, table), table.main_grad


@pytest.mark.megatron(since="0.13")
def test_the_gradient_of_the_table_can_be_asked_for():
    job = JOBS["gpt"].but(spec="te")
    found = on_npu(differentiated, specs.configured(job, **RECOMPUTED, **FUSED))
    stock = on_reference(differentiated, JOBS["gpt"])
    torch.testing.assert_close(found, stock, rtol=1e-3, atol=1e-6)
