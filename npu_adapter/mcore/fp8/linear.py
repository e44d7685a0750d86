"""A linear, or all local experts' linears, with its three matmuls in FP8."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import mappings
from torch import Tensor

from npu_adapter import torch_compat
from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.fp8 import delayed
from npu_adapter.mcore.fp8.kept_weights import kept
from npu_adapter.mcore.fp8.scope import Pass, Recipe, now
from npu_adapter.mcore.layers import delayed_wgrad
from npu_adapter.mcore.main_grad import experts_accumulate, placeholder
from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.ops.fp8 import matmuls, recipes
from npu_adapter.ops.fp8.plain import Counts, Operand
from npu_adapter.ops.fp8.recipes import Quantized, Wanted
from npu_adapter.parallel.collectives import start_gather, start_reduce_scatter

_STATELESS = {
    "mxfp8": recipes.mxfp8,
    "blockwise": recipes.blockwise,
    "tensorwise": recipes.tensorwise,
}
#: Ranks' transposes can be joined only if each has a multiple of so many rows.
_ROWS_TO_JOIN = {"mxfp8": 64, "blockwise": 128}


def whole(layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """``forward`` of a linear that is not split, or whose caller communicates."""
    return _with_bias(layer, product(layer, x, [layer.weight]))


def column(
    layer: Any, x: Tensor, weight: Tensor | None = None, runtime_gather_output: bool | None = None
) -> tuple[Tensor, Tensor | None]:
    if weight is not None:
        raise UnsupportedError("In FP8 a linear multiplies by its own weight, and takes no other.")
    group = layer.tp_group
    if layer.explicit_expert_comm or layer.tp_size == 1:
        return whole(layer, x)
    summed = None if layer.disable_grad_reduce and not layer.sequence_parallel else group
    y, bias = _with_bias(layer, product(layer, x, [layer.weight], None, summed))
    if layer.gather_output if runtime_gather_output is None else runtime_gather_output:
        y = mappings.gather_from_tensor_model_parallel_region(y, group=group)
    return y, bias


def row(layer: Any, x: Tensor) -> tuple[Tensor, Tensor | None]:
    group = layer.tp_group
    if layer.explicit_expert_comm or layer.tp_size == 1:
        return whole(layer, x)
    if not layer.input_is_parallel:
        x = mappings.scatter_to_tensor_model_parallel_region(x, group=group)
    y = product(layer, x, [layer.weight])
    if layer.sequence_parallel:
        return _with_bias(
            layer, mappings.reduce_scatter_to_sequence_parallel_region(y, group=group)
        )
    return _with_bias(layer, mappings.reduce_from_tensor_model_parallel_region(y, group=group))


def _with_bias(layer: Any, y: Tensor) -> tuple[Tensor, Tensor | None]:
    if layer.skip_bias_add or layer.bias is None:
        return y, layer.bias
    return y + layer.bias.to(y.dtype), None


class _Call(NamedTuple):
    """
    Attributes:
        group: The ranks that split a column-parallel linear, and sum its input's gradient.
        is_gathered: Each of them holds a part of the input's rows.
        is_delayed: The weights' gradients wait for ``backward_dw``.
    """

    layer: Any
    weights: Sequence[Any]
    recipe: Recipe
    outermost: Pass
    counts: Counts | None
    group: Any
    is_gathered: bool
    is_delayed: bool

    def quantize(self, role: str, x: Tensor, wanted: Wanted) -> Quantized:
        recipe, is_gradient = self.recipe, role == "grad_output"
        dtype = recipe.backward if is_gradient else recipe.forward
        if recipe.history is None:
            is_tiled = role == "weight" and recipe.name == "blockwise"
            quantizer = recipes.blockwise_weight if is_tiled else _STATELESS[recipe.name]
            return quantizer(dtype, x, wanted)
        columns = delayed.columns_of(self.layer, recipe.history)
        table, own = columns.of(role)
        replayed = None if is_gradient else now.replayed
        scale, inverse = (replayed or {}).get(table, table.scales)
        quantized, amax = recipes.with_scale(dtype, x, wanted, scale[own], inverse[own])
        if replayed is None:
            columns.record(role, amax, self.outermost.trains)
        return quantized


def product(
    layer: Any,
    x: Tensor,
    weights: Sequence[Any],
    counts: Sequence[int] | None = None,
    group: Any = None,
) -> Tensor:
    """`x` times the transposed weight. With several, `counts` has the rows of each."""
    recipe, outermost = now.recipe, now.outermost
    assert recipe is not None and outermost is not None
    if torch.is_autocast_enabled("npu"):
        x = x.to(torch.get_autocast_dtype("npu"))
    if counts is not None and (len(counts) != len(weights) or sum(counts) != len(x)):
        raise ValueError(
            f"{len(weights)} experts and {len(x)} rows do not fit the tokens per expert {counts}."
        )
    now.has_run, layer.is_first_microbatch = True, False
    trains_weights = any(weight.requires_grad for weight in weights)
    if recipe.history:
        outermost.note(layer, has_backward=x.requires_grad or trains_weights)
        outermost.tables[delayed.columns_of(layer, recipe.history).take()] = None
    call = _Call(
        layer,
        weights,
        recipe,
        outermost,
        tuple(counts) if counts is not None and len(weights) > 1 else None,
        group,
        is_gathered=group is not None and layer.sequence_parallel,
        is_delayed=delayed_wgrad.is_delayed(layer, x, weights),
    )
    is_kept = torch.is_grad_enabled() and trains_weights
    y = _Linear.apply(x, call, is_kept, *(() if call.is_delayed else weights))
    leading = [*x.shape[:-1]]
    if call.is_gathered:
        leading[0] *= group.size()
    return y.view(*leading, y.shape[-1])


def _quantized_weights(call: _Call, with_transpose: bool) -> Quantized:
    def quantize() -> Quantized:
        weights = call.weights[0] if call.counts is None else torch.stack(list(call.weights))
        return call.quantize("weight", weights, Wanted(columns=with_transpose))

    marks = call.recipe, *((weight.data_ptr(), _version(weight)) for weight in call.weights)
    trains = call.outermost.trains and call.layer.training
    return kept.get(call.layer, marks, trains, with_transpose, quantize)


def _version(weight: Tensor) -> int | None:
    return None if weight.is_inference() else torch_compat.version_counter(weight)


def _keeps_original(call: _Call, x: Tensor, rows: int) -> bool:
    """Backward quantizes it again where it is in memory anyway, or is recomputed."""
    layer = call.layer
    is_free = layer.save_original_input or layer.ub_name == "proj" or hasattr(x.grad_fn, "emptied")
    is_ragged = call.is_gathered and rows % _ROWS_TO_JOIN.get(call.recipe.name, 1) != 0
    return call.recipe.history is None and (is_free or is_ragged)


def _start_gather(part: Operand, group: Any) -> Callable[[], Operand]:
    """Join the ranks' rows. A scale for the whole tensor is the same on all of them."""
    data = start_gather(part.data.view(torch.uint8), group, 0)
    scale = start_gather(part.scale, group, 0) if part.is_mx else lambda: part.scale
    return lambda: Operand(data().view(part.data.dtype), scale())


def _rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1]).contiguous()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _Call, is_kept: bool, *weights: Tensor) -> Tensor:
        ctx.call, ctx.shape = call, x.shape
        # A first pass of recomputation has no graph, but its weights serve the second.
        weight = _quantized_weights(call, call.outermost.trains or x.requires_grad or is_kept)
        ctx.weight, rows = weight.columns, _rows(x)
        if not len(rows):
            return rows.new_empty(0, len(call.weights[0]))
        keeps_original = is_kept and _keeps_original(call, x, len(rows))
        group = call.group if call.is_gathered else None
        wanted = Wanted(True, is_kept and not keeps_original, call.counts, group)
        own = call.quantize("input", rows, wanted)
        if is_kept:
            ctx.save_for_backward(*([x] if keeps_original else own.columns.t()))
        operand = _start_gather(own.rows, group)() if call.is_gathered else own.rows
        return matmuls.product(operand, weight.rows, x.dtype, call.counts)

    @staticmethod
    @first_order_only("A linear in FP8")
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call, saved, for_x = ctx.call, ctx.saved_tensors, None
        needs_x = ctx.needs_input_grad[0]
        x = _start_restoring(call, saved) if saved else None
        dy = Quantized(None, None)
        if len(gradient):
            wanted = Wanted(needs_x, bool(saved), call.counts)
            dy = call.quantize("grad_output", gradient.contiguous(), wanted)
            if needs_x:
                partial = matmuls.product(dy.rows, ctx.weight, gradient.dtype, call.counts)
                for_x = _start_summing(call, partial)
        elif needs_x:
            for_x = functools.partial(gradient.new_empty, ctx.shape)
        compute = functools.partial(_weight_gradients, call, dy.columns, x)
        if call.is_delayed:
            delayed_wgrad.put_off(call.layer, call.weights, compute)
        is_wanted = any(ctx.needs_input_grad[3:])
        for_weights = compute() if is_wanted else [None] * len(ctx.needs_input_grad[3:])
        if call.outermost.first is call.layer:
            for tables in call.outermost.tables:
                tables.backward.update()
        return for_x().view(ctx.shape) if for_x else None, None, None, *for_weights


def _start_restoring(call: _Call, saved: Sequence[Tensor]) -> Callable[[], Operand]:
    """The whole input's transpose, from what forward has kept."""
    if len(saved) == 1:
        rows = _rows(saved[0])
        gathered = start_gather(rows, call.group, 0) if call.is_gathered else lambda: rows
        return lambda: call.quantize("input", gathered(), Wanted(False, True, call.counts)).columns
    own = Operand(*saved)
    joined = _start_gather(own, call.group) if call.is_gathered else lambda: own
    return lambda: joined().t()


def _start_summing(call: _Call, partial: Tensor) -> Callable[[], Tensor]:
    """It runs beside the matmul for the weight's gradient."""
    if call.is_gathered:
        return start_reduce_scatter(partial, call.group, 0)
    work = None if call.group is None else dist.all_reduce(partial, group=call.group, async_op=True)

    def result() -> Tensor:
        if work is not None:
            work.wait()
        return partial

    return result


def _weight_gradients(call: _Call, dy: Operand | None, x: Any) -> Sequence[Tensor | None]:
    """What autograd is to get. Without any rows there is no `dy`."""
    weights, counts = call.weights, call.counts
    if counts and call.recipe.name == "blockwise":
        counts = recipes.in_whole_tiles(counts)
    if experts_accumulate(call.layer.config, weights):
        if dy is not None:
            matmuls.add_products([weight.main_grad for weight in weights], dy, x(), counts)
        return [placeholder(weight) for weight in weights]
    if dy is None:
        return [torch.zeros_like(weight) for weight in weights]
    found = matmuls.product(dy, x(), weights[0].dtype, counts)
    return [found] if counts is None else found.unbind()
