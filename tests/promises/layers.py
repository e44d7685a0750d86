"""Whole layers that a release pickles, with their inputs and results. It also runs on releases.

Process groups and the lambdas that Megatron registers as hooks never pickle, so they are left out.
Without a group of its own, a layer uses Megatron's global one.
"""

import copyreg

import torch
import torch.distributed as dist

from tests.support.gpt import Job, start_megatron, transformer_config

#: The keywords of `start_megatron` for each set of layers. Each set is one file for each rank.
LAYOUTS = {"whole": {}, "2d": {"tp": 2}, "context": {"context_parallel_size": 2}}
_SIZES = {"num_layers": 1, "hidden_size": 8, "ffn_hidden_size": 8, "num_attention_heads": 2}


def write(folder):
    from megatron.core import parallel_state

    for kind in {dist.ProcessGroup, type(dist.group.WORLD)}:
        copyreg.pickle(kind, lambda _: (type(None), ()))
    for layout, build in {"whole": _whole, "2d": _two_dimensional, "context": _context}.items():
        parallel_state.destroy_model_parallel()
        start_megatron(**LAYOUTS[layout])
        saved = {}
        for name, (layer, inputs) in dict(build()).items():
            _prepare(layer.to("npu"))
            saved[name] = layer, inputs, results(layer, inputs)
        torch.save(saved, folder / f"layers-{layout}-{dist.get_rank()}.pt")
        if layout == "whole" and dist.get_rank() == 0:
            torch.save(saved["TENorm RMSNorm"][0].cpu(), folder / "norm.pt")


def results(layer, inputs):
    """The output, all gradients and the keys of the state, on the host."""
    inputs = [x.detach().to("npu").requires_grad_() if torch.is_tensor(x) else x for x in inputs]
    output = layer(*inputs)
    output = output[0] if isinstance(output, tuple) else output
    sources = {"input": inputs[0], **dict(layer.named_parameters())}
    weights = torch.linspace(-1, 2, output.numel()).view_as(output).to("npu")
    gradients = torch.autograd.grad((output * weights).sum(), list(sources.values()))
    tensors = {"output": output, **dict(zip(sources, gradients, strict=True))}
    return {name: t.detach().cpu() for name, t in tensors.items()}, sorted(layer.state_dict())


def _prepare(layer):
    for parameter in layer.parameters():
        parameter.detach().copy_(torch.randn(parameter.shape) / 2)
    for module in layer.modules():
        hooks = module._load_state_dict_pre_hooks
        for key in [key for key, hook in hooks.items() if hook.hook.__name__ == "<lambda>"]:
            del hooks[key]


def _config(tp=1, **settings):
    return transformer_config(Job(tp=tp, config={**_SIZES, "add_bias_linear": True, **settings}))


def _block(config, spec):
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer.transformer_block import TransformerBlock

    layers = get_gpt_decoder_block_spec(config, spec == "te", config.normalization)
    return TransformerBlock(config, layers)


def _whole():
    from megatron.core.extensions import transformer_engine as te
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    x = torch.randn(4, 1, 8)
    for kind in ("LayerNorm", "RMSNorm"):
        config = _config(normalization=kind, layernorm_zero_centered_gamma=kind == "LayerNorm")
        yield kind, (WrappedTorchNorm(config, 8), [x])
        yield f"TENorm {kind}", (te.TENorm(config, 8), [x])
    linear = {"config": config, "init_method": config.init_method, "skip_bias_add": False}
    yield "TELinear", (te.TELinear(8, 4, parallel_mode="duplicated", bias=True, **linear), [x])
    column = te.TEColumnParallelLinear(8, 4, gather_output=False, bias=True, **linear)
    yield "TEColumnParallelLinear", (column, [x])
    for spec in ("local", "te"):
        yield f"{spec} block", (_block(config, spec), [x, None])
    experts = _config(num_moe_experts=2, moe_grouped_gemm=True, moe_router_pre_softmax=True)
    grouped = _block(experts, "te").layers[0].mlp.experts
    for name in ("linear_fc1", "linear_fc2"):
        layer = getattr(grouped, name)
        layer.skip_bias_add = False
        yield f"grouped {name}", (layer, [x[:, 0], [1, 3]])


def _two_dimensional():
    for spec, kind in (("local", "LayerNorm"), ("te", "RMSNorm")):
        config = _config(tp=2, tp_2d=True, tp_x=1, tp_y=2, normalization=kind)
        yield f"{spec} block", (_block(config, spec), [torch.randn(4, 1, 8), None])


def _context():
    block = _block(_config(context_parallel_size=2), "te")
    heads = torch.randn(3, 4, 1, 2, 4) + dist.get_rank()
    yield "attention", (block.layers[0].self_attention.core_attention, [*heads, None])
