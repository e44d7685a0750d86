"""Turns Megatron's attention, MLP and transformer block into their 2D forms."""

from __future__ import annotations

import copy
import dataclasses
import functools
import math
from typing import Any

from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.tp_2d.collectives import gather_from_grid, split_over_grid
from npu_adapter.mcore.tp_2d.grid import grid_of, grid_sizes
from npu_adapter.mcore.tp_2d.shards import Sharded2D
from npu_adapter.patches.features.tp_2d import linear, steps
from npu_adapter.patches.features.tp_2d.checks import check_config, check_sequence


def attention_parts(config: Any, submodules: Any) -> tuple[Any, Any]:
    """Return the config and submodules to build `SelfAttention` from.

    Between its two linears each rank has the whole sequence for 1/(X·Y) of the heads, as in 1D.
    So everything there is built from a 1D config, in which copies of a KV head count as heads.
    """
    check_config(config)
    inner = copy.copy(config)
    vars(inner).update(tp_2d=False, tp_x=1, tp_y=1, model_config=config)
    inner.num_query_groups = math.lcm(config.num_query_groups, config.tensor_model_parallel_size)
    qkv = linear.FusedQkvLinear2D if _has_norm(submodules.linear_qkv) else linear.QkvLinear2D
    return inner, dataclasses.replace(
        submodules, linear_qkv=qkv, linear_proj=linear.ProjectionLinear2D
    )


def mlp_parts(config: Any, submodules: Any) -> tuple[Any, Any]:
    check_config(config)
    fc1 = linear.FusedUpLinear2D if _has_norm(submodules.linear_fc1) else linear.UpLinear2D
    return config, dataclasses.replace(submodules, linear_fc1=fc1, linear_fc2=linear.DownLinear2D)


def finish_block(block: Any) -> None:
    """Give a built `TransformerBlock` its 1D ends, and dropout that differs between shards."""
    _require_2d_parameters(block)
    for layer in block.layers:
        for name in "self_attn_bda", "mlp_bda":
            # A module here is the identity of a layer that lacks this half.
            if not isinstance(get := getattr(layer, name), nn.Module):
                setattr(layer, name, functools.partial(_with_own_dropout, get))
    block.register_forward_pre_hook(_enter, with_kwargs=True)
    block.register_forward_hook(steps.watch_backward)
    if block.post_process:
        block.register_forward_hook(_leave)


def stage_shape(shape: Any, config: Any) -> Any:
    """What one stage sends to the next, given the `[s, b, H]` that Megatron expects."""
    if not shape or config.variable_seq_lengths:
        return shape
    x, y = grid_sizes(config)
    length, batch, hidden = shape
    # Later stages refuse here what the first refuses in `_enter`, rather than wait for it.
    check_sequence(length, x, y)
    return length // x, batch, hidden // y


def _has_norm(spec: Any) -> bool:
    """Whether the spec's linear also holds the norm before it, as TransformerEngine's do."""
    kind = getattr(spec, "module", spec)
    return any("LayerNorm" in base.__name__ for base in getattr(kind, "__mro__", ()))


def _require_2d_parameters(block: Any) -> None:
    for path, module in block.named_modules():
        per_head = path.endswith(("self_attention.q_layernorm", "self_attention.k_layernorm"))
        if per_head or isinstance(module, Sharded2D):
            continue
        if next(module.parameters(recurse=False), None) is not None:
            raise UnsupportedError(
                f"{path} is a {type(module).__name__}, which has no 2D form. Use Megatron's dense "
                "GPT layer specs without NPU_ADAPTER_DISABLE=norm, or turn off tp_2d."
            )


def _with_own_dropout(get_bias_dropout_add: Any, training: bool, fused: bool) -> Any:
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    bias_dropout_add = get_bias_dropout_add(training, fused)

    def forked(x_with_bias: Any, residual: Tensor, prob: float) -> Tensor:
        if not training or not prob:
            return bias_dropout_add(x_with_bias, residual, prob)
        # The default generator is the same on all tensor-parallel ranks.
        with get_cuda_rng_tracker().fork():
            return bias_dropout_add(x_with_bias, residual, prob)

    return forked


def _enter(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _check_call(kwargs)
    if not block.pre_process:
        return None
    whole = args[0] if args else kwargs["hidden_states"]
    grid = grid_of(block.config)
    check_sequence(len(whole), grid.x.size, grid.y.size)
    tile = split_over_grid(whole, grid)
    return ((tile, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": tile})


def _leave(block: Any, _: Any, output: Tensor) -> Tensor:
    return gather_from_grid(output, grid_of(block.config))


def _check_call(kwargs: dict[str, Any]) -> None:
    if any(kwargs.get(name) is not None for name in ("inference_context", "inference_params")):
        raise UnsupportedError(
            "2D tensor parallelism cannot generate with a KV cache: single tokens do not split. "
            "Load the checkpoint with tp_2d off."
        )
    if kwargs.get("extract_layer_indices"):
        raise UnsupportedError(
            "2D tensor parallelism does not gather the outputs of single layers. "
            "Leave out extract_layer_indices, or turn off tp_2d."
        )
    bias = kwargs.get("attention_bias")
    if bias is not None and bias.dim() > 2 and bias.shape[-3] > 1:
        raise UnsupportedError(
            "2D tensor parallelism assigns heads in another order than 1D, so an attention "
            f"bias for each of {bias.shape[-3]} heads would not match. Give one bias for all "
            "heads, or turn off tp_2d."
        )
