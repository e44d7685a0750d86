"""Megatron-Bridge's LoRA adapters, in the layouts where their ranks do not add up to one model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import mappings
from megatron.core.utils import unwrap_model
from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.patching import Original, bind


def build_adapter(original: Callable[..., None], adapter: Any, *args: Any, **kwargs: Any) -> None:
    """The adapter of one linear, or the one that all of a layer's experts share."""
    original(adapter, *args, **kwargs)
    if _is_dora(adapter) and adapter.input_is_parallel and _size(adapter.tp_group) > 1:
        raise UnsupportedError(
            "Megatron-Bridge's DoRA takes a row-parallel weight's norm over one rank's shard. Use "
            "LoRA, or leave linear_proj and linear_fc2 out of target_modules."
        )
    given = bind(original, (adapter, *args), kwargs).arguments
    caller_communicates = adapter.is_expert or given["disable_tensor_parallel_comm"]
    if caller_communicates and adapter.base_linear_is_parallel and _size(adapter.tp_group) > 1:
        for linear in (adapter.linear_in, adapter.linear_out):
            linear.explicit_expert_comm, linear.gather_output = True, False
        _join_between_the_factors(adapter, adapter.tp_group)
        if adapter.input_is_parallel:
            adapter.linear_out.register_forward_hook(_as_partial_sum)
    if adapter.is_expert:
        _reduce_over_the_experts_replicas(adapter, adapter.tp_group)
    if adapter._uses_grouped_expert_sharding() and _size(adapter.ep_group) > 1:
        for weight in adapter.parameters():
            _copy_from_the_first_rank(weight, adapter.ep_group)
            # The gradient's norm leaves out what has this mark, and so counts one copy.
            weight.shared = adapter.ep_group.rank() > 0


def build_per_expert_adapter(
    original: Callable[..., None], adapter: Any, *args: Any, **kwargs: Any
) -> None:
    from megatron.bridge.peft.utils import ParallelLinearAdapter

    original(adapter, *args, **kwargs)
    group = adapter.expert_tp_group
    _reduce_over_the_experts_replicas(adapter, group)
    if _size(group) == 1:
        return
    _join_between_the_factors(adapter, group)
    # All ranks drew the same shard of A, and equal rows of A stay equal in training.
    method = bind(original, (adapter, *args), kwargs).arguments["column_init_method"]
    draw, weight = ParallelLinearAdapter._get_init_fn(adapter, method), adapter.linear_in.weight
    shards = [draw(torch.empty_like(weight)) for _ in range(group.size())]
    weight.detach().copy_(shards[group.rank()])


def without_a_gather(original: Callable[..., Tensor], adapter: Any, tensor: Tensor) -> Tensor:
    """Upstream gathers a column-parallel layer's hidden values, or a row-parallel one's output."""
    return _among_zeros(tensor, adapter.expert_tp_group) if adapter.input_is_parallel else tensor


def unpadded(original: Original, x: Tensor, mult: int) -> tuple[Tensor, int]:
    """Upstream pads outside autograd, which cuts the gradient. Nothing splits these rows."""
    return x, 0


def on_the_whole_sequence(
    original: Callable[..., Tensor], adapter: Any, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """The adapter of a replicated layer, such as the router, is split all the same. Under sequence
    parallelism it would join the columns of different tokens."""
    group = adapter.tp_group
    if adapter.base_linear_is_parallel or not adapter.config.sequence_parallel or _size(group) == 1:
        return original(adapter, x, *args, **kwargs)
    whole = mappings.gather_from_sequence_parallel_region(x, group=group)
    output = original(adapter, whole, *args, **kwargs)
    return mappings.scatter_to_sequence_parallel_region(output, group=group)


def export_gates_first(
    original: Original, bridge: Any, megatron_model: Any, *args: Any, **kwargs: Any
) -> Any:
    """Upstream takes the first half of the experts' gathered B for the gate's rows, although each
    rank's shard has rows of both the gate and the up projection."""
    model = megatron_model[0] if isinstance(megatron_model, list) else megatron_model
    if any(map(_is_dora, model.modules())):
        raise UnsupportedError(
            "Megatron-Bridge would export DoRA without its magnitudes. Keep Megatron's "
            "checkpoint, or train LoRA."
        )
    tasks_by_layer = original(bridge, megatron_model, *args, **kwargs)
    for layer, tasks in tasks_by_layer.items():
        is_fused = layer.endswith("linear_fc1") and unwrap_model(model).config.gated_linear_unit
        for task in tasks:
            b = task.linear_out_task.mapping
            if is_fused and b.is_expert and task.adapter_key is None:
                b.gather_from_tp_ranks = functools.partial(_gates_first, b.gather_from_tp_ranks)
    return tasks_by_layer


def _gates_first(gather: Callable[[Tensor], list[Tensor]], shard: Tensor) -> list[Tensor]:
    gates, ups = zip(*(part.chunk(2, dim=-2) for part in gather(shard)), strict=True)
    return [*gates, *ups]


def _is_dora(module: nn.Module) -> bool:
    return hasattr(module, "init_weight_magnitude")


def _size(group: Any) -> int:
    return 1 if group is None else group.size()


def _join_between_the_factors(adapter: Any, group: Any) -> None:
    join = functools.partial(_whole_hidden_values, group, adapter.input_is_parallel)
    adapter.activation.register_forward_pre_hook(join)


def _whole_hidden_values(
    group: Any, is_partial_sum: bool, activation: nn.Module, inputs: tuple[Tensor]
) -> Tensor:
    """Each rank's rows of B read all of A's output, and give a share of its gradient."""
    hidden = inputs[0].clone() if is_partial_sum else _among_zeros(inputs[0], group)
    if not hidden.numel():  # The ranks of this group hold the same tokens.
        return hidden
    summed = mappings.reduce_from_tensor_model_parallel_region(hidden, group=group)
    return mappings.copy_to_tensor_model_parallel_region(summed, group=group)


def _as_partial_sum(linear: Any, inputs: Any, output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    return _among_zeros(output[0], linear.tp_group), output[1]


def _among_zeros(columns: Tensor, group: Any) -> Tensor:
    """This rank's columns in their place, so that a sum over the ranks gives the whole."""
    if _size(group) == 1:
        return columns
    width, rank = columns.shape[-1], group.rank()
    return nn.functional.pad(columns, (rank * width, (group.size() - rank - 1) * width))


def _reduce_over_the_experts_replicas(adapter: Any, group: Any) -> None:
    """Even without expert parallelism, they are not the dense layers' when ETP is not TP."""
    if _size(group) != adapter.config.tensor_model_parallel_size:
        for weight in adapter.parameters():
            weight.allreduce = False


def _copy_from_the_first_rank(weight: Tensor, group: Any) -> None:
    if not weight.is_meta:
        values = weight.detach().to("npu")
        dist.broadcast(values, dist.get_global_rank(group, 0), group=group)
        weight.detach().copy_(values)
