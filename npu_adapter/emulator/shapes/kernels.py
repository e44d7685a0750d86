"""Answers for the emulator's kernels with results of the right shape, and counts their work."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_adapter.emulator.chips import current_chip
from npu_adapter.emulator.operators import tp_overlap
from npu_adapter.emulator.rates import CHIP_RATES, ChipRates
from npu_adapter.emulator.shapes import values, work

#: Returned to the emulator, which then computes the operator itself.
COMPUTE = None

# These ignore what their first argument holds.
_OVERWRITE = {
    f"aten::{name}" for name in ("fill_", "zero_", "copy_", "_foreach_zero_", "_foreach_copy_")
}
# A checked loss is finite.
_CONSTANT = {"aten::isnan": False, "aten::isinf": False, "aten::isfinite": True}
_SORTS = {"aten::sort", "aten::topk"}
_LONGEST_SORT = 2**14


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class _Argument(NamedTuple):
    """A result that is the call's tensor at this place."""

    place: int
    layout: _Layout


class _Call(NamedTuple):
    """All that follows from an operator and the layouts of its arguments."""

    results: Any
    written: tuple[int, ...]
    read: tuple[int, ...]
    is_small: bool
    work: work.Work


class Kernels:
    """`observe` gets each launch's work, once its results have their memory."""

    def __init__(self, observe: Callable[[work.Work], None]) -> None:
        self._observe = observe
        self._rates = CHIP_RATES[current_chip().family]
        self._calls: dict[Any, _Call] = {}

    def stock(self, name: str, overload: str, arguments: Sequence[Any], syncs: bool) -> Any:
        """Return the tuple of results, or `COMPUTE`."""
        if syncs:
            return self._needs_values(name, arguments)
        return self.answer(_operator(name, overload), arguments)

    def answer(self, operator: Any, arguments: Sequence[Any]) -> Any:
        """`arguments` are all of the schema's, in order."""
        tensors = list(values.tensors_in(arguments))
        operator = _for_numbers(operator, arguments)
        key = operator, _signature(arguments)
        call = self._calls.get(key)
        if call is None:
            call = self._calls[key] = _study(operator, arguments, tensors, self._rates)
        name = operator._schema.name
        if name in tp_overlap.KINDS:
            tp_overlap.begin(tp_overlap.KINDS[name], arguments)
        if call.is_small and all(values.is_known(tensors[place]) for place in call.read):
            for place in call.written:
                values.overwritten(tensors[place])
            self._observe(call.work)
            return COMPUTE
        for place in call.written:
            values.forget(tensors[place])
        results = tuple(_build(result, tensors) for result in call.results)
        if name in _CONSTANT:
            results[0].fill_(_CONSTANT[name])
        self._observe(call.work)
        return results

    def copy(self, source: Tensor, target: Tensor) -> bool:
        """Return whether the bytes are to be moved."""
        self._observe(work.of_copy(source, target, self._rates))
        if target.is_cpu:
            values.read_on_host(source)
            return values.is_small(source.numel(), source.dtype)
        if values.is_computed(source) and values.is_small(target.numel(), target.dtype):
            values.overwritten(target)
            return True
        values.forget(target)
        return False

    def knows(self, tensor: Tensor) -> bool:
        return values.is_known(tensor)

    def _needs_values(self, name: str, arguments: Sequence[Any]) -> Any:
        tensors = list(values.tensors_in(arguments))
        if name == "aten::_local_scalar_dense":
            values.read_on_host(tensors[0])
            return COMPUTE
        self._observe(work.of_bytes(name.partition("::")[2], 2 * tensors[0].nbytes, self._rates))
        if "index_put" in name:
            if all(map(values.is_computed, tensors)):
                return COMPUTE
            values.forget(tensors[0])
            return (tensors[0],)
        selects = name in ("aten::index", "aten::masked_select")
        if not all(map(values.is_known, tensors[selects:])):
            raise values.needed(f"calls {name.partition('::')[2]} on a tensor")
        return COMPUTE


@functools.cache
def _operator(name: str, overload: str) -> Any:
    namespace, _, packet = name.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def _for_numbers(operator: Any, arguments: Sequence[Any]) -> Any:
    """``tensor % 2`` arrives as the overload for two tensors, which Python cannot call so."""
    if operator is torch.ops.aten.remainder.Tensor and not isinstance(arguments[1], Tensor):
        return torch.ops.aten.remainder.Scalar
    return operator


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    # A learning rate changes no shape, and would fill the table.
    return type(value) if isinstance(value, float | torch.Generator) else value


def _study(
    operator: Any, arguments: Sequence[Any], tensors: list[Tensor], rates: ChipRates
) -> _Call:
    schema = operator._schema
    twins: list[Tensor] = []

    def on_meta(value: Any) -> Any:
        if isinstance(value, Tensor):
            twins.append(_new(_layout(value), "meta"))
            return twins[-1]
        if isinstance(value, list | tuple):
            return [on_meta(item) for item in value]
        if isinstance(value, torch.device):
            return torch.device("meta")
        return None if isinstance(value, torch.Generator) else value

    positional, keywords = [], {}
    written: list[int] = []
    unread: list[int] = []
    for formal, value in zip(schema.arguments, arguments, strict=True):
        first = len(twins)
        twin = on_meta(value)
        if "bitwise" in schema.name and str(formal.type) == "Tensor" and isinstance(twin, int):
            # A wrapped number arrives as Python's, which only arithmetic takes back.
            twin = torch.tensor(twin, device="meta")
        if formal.kwarg_only:
            keywords[formal.name] = twin
        else:
            positional.append(twin)
        if formal.alias_info and formal.alias_info.is_write:
            written += range(first, len(twins))
            if formal.is_out or schema.name in _OVERWRITE:
                unread += range(first, len(twins))
    # With nothing to return, there is no shape to find, and there may be no meta kernel.
    returned = operator(*positional, **keywords) if schema.returns else ()
    returned = (returned,) if len(schema.returns) == 1 else returned
    is_contiguous = torch.Tag.pointwise in operator.tags or not schema.name.startswith("aten::")

    def describe(result: Any) -> Any:
        if isinstance(result, list | tuple):
            return [describe(item) for item in result]
        if not isinstance(result, Tensor):
            return result
        for place in written:
            if twins[place] is result:
                return _Argument(place, _layout(result))
        return _layout(result.contiguous() if is_contiguous else result)

    outputs = list(values.tensors_in(returned))
    is_small = all(values.is_small(t.numel(), t.dtype) for t in (*twins, *outputs))
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    is_slow = schema.name in _SORTS and twins[0].numel() > _LONGEST_SORT
    read = tuple(place for place in range(len(twins)) if place not in unread)
    named = dict(zip((formal.name for formal in schema.arguments), arguments, strict=True))
    return _Call(
        [describe(result) for result in returned],
        tuple(written),
        read,
        is_small and not is_random and not is_slow and schema.name.startswith("aten::"),
        work.of_operator(
            operator,
            named,
            [tensors[place] for place in read],
            [twins[place] for place in written],
            [t for t in outputs if not _among(t, twins)],
            rates,
        ),
    )


def _among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor is other for other in others)


def _layout(tensor: Tensor) -> _Layout:
    return _Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _new(layout: _Layout, device: str) -> Tensor:
    return torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=device)


def _build(result: Any, tensors: list[Tensor]) -> Any:
    if isinstance(result, _Argument):
        tensor, layout = tensors[result.place], result.layout
        if tensor.shape != layout.shape:
            tensor.resize_(math.prod(layout.shape)).as_strided_(layout.shape, layout.stride)
        return tensor
    if isinstance(result, _Layout):
        tensor = _new(result, "npu")
        values.forget(tensor)
        return tensor
    return [_build(item, tensors) for item in result] if isinstance(result, list) else result
