"""Sparse attention's kernels for the guard's tests, and its layer for those of Megatron."""

from unittest import mock

import torch

from tests.support.kernels import with_gradients
from tests.support.rank import on_npu_side


def _small(numbers, dtype, groups=1, width=576):
    """Two documents, of which the second has earlier keys. Each query takes all that it sees."""
    from npu_adapter.ops.dsa_kernels import Indexer, Run

    runs = (Run(range(3), range(3)), Run(range(3, 13), range(3, 20)))
    seen = torch.tensor([1, 2, 3, *range(8, 18)])[:, None]
    indices = torch.where(torch.arange(1024) < seen, seen - 1 - torch.arange(1024), -1)
    weights = (numbers(13, 8, dtype=dtype) / 32).detach().requires_grad_()
    indexer = Indexer(numbers(13, 8, 128, dtype=dtype), weights, numbers(20, 128, dtype=dtype))
    query, key = numbers(13, 32, width, dtype=dtype), numbers(20, groups, width, dtype=dtype)
    return runs, indices.int().to("npu"), indexer, query, key


def selection(numbers, dtype):
    from npu_adapter.ops.dsa_kernels import select

    runs, _, indexer, *_ = _small(numbers, dtype, width=1)
    return [select(indexer, runs, 4)]


def attention(numbers, dtype):
    from npu_adapter.ops.dsa_kernels import attend

    runs, indices, _, query, key = _small(numbers, dtype)
    return with_gradients(attend(query[:, :2], key, 512, indices, runs, 0.04)[0], query, key)


def loss(numbers, dtype, is_sparse):
    from npu_adapter.ops.dsa_kernels import Teacher, attend, indexer_loss

    runs, indices, indexer, query, key = _small(numbers, dtype, *[] if is_sparse else [32, 192])
    teacher = Teacher(query.detach(), key.detach(), 0.05)
    if is_sparse:
        lse = attend(*teacher[:2], 512, indices, runs, 0.05)[1]
        teacher = teacher._replace(indices=indices, lse=lse)
    return with_gradients(indexer_loss(indexer, teacher, runs), *indexer[:3])


def on_local_layers(attention):
    """Change a spec of sparse attention so that stock Megatron runs it without CUDA packages."""

    class Linear(torch.nn.Linear):
        def __init__(self, inputs, outputs, *, config, **_):
            super().__init__(inputs, outputs, bias=False, dtype=config.params_dtype)

        def forward(self, x):
            return super().forward(x), None

    class Norm(torch.nn.LayerNorm):
        def __init__(self, config, hidden_size, eps):
            super().__init__(hidden_size, eps, dtype=config.params_dtype)

    indexer = attention.submodules.indexer.submodules
    indexer.linear_wq_b = indexer.linear_wk = indexer.linear_weights_proj = Linear
    indexer.k_norm = Norm
    skip_the_rotation()
    return attention


def skip_the_rotation():
    """Megatron rotates only bf16, with a CUDA package. A rotation changes no score."""
    from megatron.core.transformer.experimental_attention_variant import dsa

    dsa.rotate_activation = lambda x: x


def keep_the_weights_in_fp32(config):
    """From 0.21 the indexer rounds them to bf16, even in a model in fp32."""
    if config.params_dtype == torch.float32:
        config.dsa_indexer_weights_proj_output_dtype = "fp32"


def layer_spec(config):
    """The whole layer: on the NPU as Megatron specifies it, and for stock on local layers."""
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
    from megatron.core.models.gpt import gpt_layer_specs as specs

    if on_npu_side():
        from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

        spec = specs.get_gpt_layer_with_transformer_engine_spec(multi_latent_attention=True)
        attention = variants.get_dsa_module_spec_for_backend(config, TESpecProvider())
    else:
        spec = specs.get_gpt_layer_local_spec(
            multi_latent_attention=True, normalization=config.normalization
        )
        attention = variants.get_dsa_module_spec_for_backend(config, mock.Mock())
        for name, module in vars(spec.submodules.self_attention.submodules).items():
            if name != "core_attention" and hasattr(attention.submodules, name):
                setattr(attention.submodules, name, module)
        on_local_layers(attention.submodules.core_attention)
    spec.submodules.self_attention = attention
    return spec
