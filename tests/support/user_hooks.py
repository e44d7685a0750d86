"""Hooks of the kinds that users add, whose effect depends on neither layout nor layer spec."""

import functools

import torch

_SCALED = (
    "embedding",
    "linear_qkv",
    "core_attention",
    "linear_proj",
    "self_attention",
    "mlp.linear_fc1",
    "mlp.linear_fc2",
    "mlp",
    "final_layernorm",
    "mixer.in_proj",
    "mixer",
)
_PENALISED = "linear_proj", "mlp.linear_fc2", "shared_experts.linear_fc2", "mixer.out_proj"


def _modules(model, *endings):
    endings = tuple(f".{ending}" for ending in endings)
    return [module for name, module in model.named_modules() if f".{name}".endswith(endings)]


def scale_outputs(model):
    def hook(module, inputs, output):
        if isinstance(output, tuple):
            return tuple(None if part is None else part * 0.75 for part in output)
        return output * 0.75

    for module in _modules(model, *_SCALED):
        module.register_forward_hook(hook)


def scale_each_expert(model):
    """It finds an expert's rows by the counts that the module is given."""

    def hook(numbers, module, inputs, output):
        rows = zip(numbers, output[0].split(inputs[1].tolist()), strict=True)
        return torch.cat([part * (1 + number) for number, part in rows]), output[1]

    for layer in _modules(model, "mlp"):
        if hasattr(layer, "experts"):
            layer.experts.register_forward_hook(functools.partial(hook, layer.local_expert_indices))


class _WithPenalty(torch.autograd.Function):
    """Adds a term to the loss from any stage of a pipeline."""

    @staticmethod
    def forward(ctx, output, penalty):
        return output.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones((), device=grad.device)


def penalise_activations(model, token_weights):
    """It keeps the inputs of linears until backward. `token_weights()` is ``[batch, tokens]``."""
    penalties = []

    def hook(module, inputs, output):
        squares, weights = inputs[0].float().square().sum(-1), token_weights()
        # From 0.21 Mamba's may have the batch first. It is never as large as the length.
        weights = weights if weights.shape == squares.shape else weights.T
        penalties.append((squares * weights).sum() / 8)

    def add_up(module, inputs, output):
        total = sum(penalties)
        penalties.clear()
        return _WithPenalty.apply(output, total)

    for module in _modules(model.decoder, *_PENALISED):
        module.register_forward_hook(hook)
    model.decoder.register_forward_hook(add_up)


def mask_gradients(model, masks):
    for name, mask in masks.items():
        if (parameter := model.get_parameter(name)).requires_grad:
            parameter.register_hook(functools.partial(torch.mul, other=mask.to(parameter)))
