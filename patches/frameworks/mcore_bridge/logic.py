"""mcore-bridge's models and LoRA on our layers and kernels."""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from npu_adapter.mcore.fp8 import scope as fp8
from npu_adapter.mcore.te.installed import has_transformer_engine
from npu_adapter.ops.grouped_matmul import grouped_matmul
from npu_adapter.patching import Original, swapped


def only_with_transformer_engine(original: Callable[[], None]) -> None:
    if has_transformer_engine():
        original()


@contextlib.contextmanager
def rope_on_the_kernel(original: Callable[[Any], Any], layer: Any) -> Iterator[None]:
    """For a layer's attention, it swaps Megatron's rotation for one in plain torch.

    That reads the scale and the layout from the config. Megatron's takes both as arguments.
    """
    from megatron.core.models.common.embeddings import rope_utils

    megatrons, config = rope_utils._apply_rotary_pos_emb_bshd, layer.config

    def rotate(
        t: Tensor,
        freqs: Tensor,
        rotary_interleaved: bool = False,
        mla_rotary_interleaved: bool | None = None,
        **options: Any,
    ) -> Tensor:
        if options.get("inverse") or options.get("mla_output_remove_interleaving"):
            return its_own(t, freqs, rotary_interleaved, mla_rotary_interleaved, **options)
        choices = (mla_rotary_interleaved, options.get("multi_latent_attention"))
        latent = next((c for c in choices if c is not None), config.multi_latent_attention)
        # The fourth parameter's name differs between releases.
        return megatrons(t, freqs, rotary_interleaved, latent, mscale=config.attention_scaling)

    with original(layer):
        its_own = rope_utils._apply_rotary_pos_emb_bshd
        chosen = megatrons if its_own is megatrons else rotate
        with swapped(rope_utils, _apply_rotary_pos_emb_bshd=chosen):
            yield


def with_sequence_parallel_linears(
    original: Original, layer: Any, *args: Any, **kwargs: Any
) -> Any:
    """Leave the gated delta net's sequence parallelism to its linears, as Megatron does.

    It would gather the input and switch the built linears over, which gives wrong gradients.
    """
    config = copy.copy(layer.config)
    config.sequence_parallel = False
    # Its deterministic route cannot pack sequences. Our kernels are deterministic too.
    config.deterministic_mode = False
    with swapped(layer, config=config):
        return original(layer, *args, **kwargs)


def one_document_at_a_time(
    original: Original, layer: Any, hidden_states: Tensor, **kwargs: Any
) -> Any:
    """The torch route of transformers' gated delta net would carry its state across a pack."""
    from megatron.core.tensor_parallel import mappings

    pack = kwargs.get("packed_seq_params")
    if pack is None or pack.qkv_format != "thd":
        return original(layer, hidden_states, **kwargs)
    config = copy.copy(layer.config)
    is_scattered, config.sequence_parallel = config.sequence_parallel, False
    if is_scattered:
        hidden_states = mappings.gather_from_sequence_parallel_region(hidden_states, False)
    bounds = pack.cu_seqlens_q if pack.cu_seqlens_q_padded is None else pack.cu_seqlens_q_padded
    documents = hidden_states.tensor_split(bounds.tolist())
    with swapped(layer, config=config):
        output = torch.cat([original(layer, rows)[0] for rows in documents if len(rows)])
    return mappings.scatter_to_sequence_parallel_region(output) if is_scattered else output, None


def with_the_layers_norm_output(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Take the branch for TransformerEngine. The one for MindSpeed computes each norm twice."""
    forward = _seeing(original, is_torch_npu_available=_false, nullcontext=_outside_fp8)
    return forward(*args, **kwargs)


def _outside_fp8() -> contextlib.AbstractContextManager[None]:
    """The adapters' context. It keeps them out of FP8 only with `fp8_param`, which we turn off."""
    return fp8.entered(None) if fp8.now.recipe else contextlib.nullcontext()


def with_adapters_like_the_layer(
    original: Callable[..., None], lora: Any, *args: Any, **kwargs: Any
) -> None:
    """Our row-parallel linear derives from Megatron's, and would get that as its adapter.

    Built without initialisation, Megatron's is left out of the gradient norm on all ranks but one.
    It also communicates where overlapped shared experts ask it not to.
    """
    from megatron.core.extensions.transformer_engine import TERowParallelLinear

    if isinstance(lora.base_layer, TERowParallelLinear):
        original = _seeing(original, RowParallelLinear=TERowParallelLinear)
    original(lora, *args, **kwargs)


def _false() -> bool:
    return False


@functools.cache
def _seeing(function: Any, **names: Any) -> Callable[..., Any]:
    """A copy of a function with other values for some globals. Its module keeps its own."""
    seen = {**function.__globals__, **names}
    return types.FunctionType(
        function.__code__, seen, function.__name__, function.__defaults__, function.__closure__
    )


def counted_in_the_gradient_norm(
    original: Callable[..., None], adapter: Any, *args: Any, **kwargs: Any
) -> None:
    """Megatron counts an unmarked parameter on the first tensor-parallel rank only.

    The other ranks hold other experts, or other shards of the optimizer's state.
    """
    from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes

    original(adapter, *args, **kwargs)
    for parameter in adapter.parameters() if adapter.is_expert else ():
        set_tensor_model_parallel_attributes(parameter, True, 0, 1)


def grouped_lora(original: Original, adapter: Any, x: Tensor, m_splits: Any) -> tuple[Tensor, None]:
    """Its own call of the kernel fails in fp32, without tokens, and with over 128 experts."""
    if adapter.use_bias or x.dim() != 2:
        return original(adapter, x, m_splits)
    weights = [getattr(adapter, f"weight{expert}").mT for expert in range(adapter.num_gemms)]
    counts = m_splits.tolist() if isinstance(m_splits, Tensor) else m_splits
    return grouped_matmul(x, weights, counts), None
