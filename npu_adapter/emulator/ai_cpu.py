"""The calls that a card runs on its AI CPU, which is slow but not wrong.

The rules are those of CANN 9.0.0. Each names its file in ``op_api`` of hicann/ops-math or
hicann/ops-nn. Many rarer operators have one too. A2 and A3 choose alike.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.chips import A5, current_chip
from npu_adapter.emulator.native import runtime

Arguments = Mapping[str, Any]
Types = list[torch.dtype]

_FLOATS = [torch.float16, torch.bfloat16, torch.float32]
_BYTES = [torch.int8, torch.uint8]
_INTEGERS = [*_BYTES, torch.int16, torch.int32, torch.int64]
_COMMON = [*_FLOATS, *_BYTES, torch.bool, torch.int32, torch.int64]
_ATOMIC = [*_FLOATS, torch.bool, torch.int8, torch.int32]
_SCATTERED = [*_FLOATS, *_BYTES, torch.int32]

#: By operator, the dtypes that stay on the AI Core, and those that A5 adds.
_BY_DTYPE: dict[str, tuple[Types, Types]] = {
    "add": ([*_COMMON, torch.complex64], []),  # add.cpp
    "mul": ([*_COMMON, torch.complex64], [torch.int16]),  # mul.cpp
    "sum": (_COMMON, []),  # reduce_sum_op.cpp, after aclnnReduceSum's casts
    "cumsum": ([*_FLOATS, torch.int32], [*_BYTES, torch.int64]),  # cumsum.cpp
    "sort": (_FLOATS, _INTEGERS),  # sort.cpp
    "topk": (_FLOATS, _INTEGERS),  # topk.cpp
    "masked_fill": (_ATOMIC, [torch.int64]),  # masked_fill.cpp
    "flip": (  # reverse_v2.cpp
        [torch.float16, torch.float32, torch.int16, torch.int32, torch.int64],
        [*_BYTES, torch.bfloat16, torch.bool, torch.float64, torch.complex64],
    ),
    "index_copy": ([*_FLOATS, torch.int32, torch.int64], _BYTES),  # scatter_update.cpp
    "bincount": ([], []),  # bincount.cpp
    "searchsorted": ([], []),  # searchsorted.cpp
    "cumprod": ([], []),  # cumprod.cpp
    "_cummax_helper": ([], []),  # cummax.cpp
}


def runs_on_ai_cpu(name: str, arguments: Arguments) -> bool:
    """`arguments` are all of the schema's, by name. Only a mask's values are read."""
    name = name.removeprefix("aten::").removesuffix("_")
    operands = (arguments.get(key) for key in ("self", "other", "index"))
    if any(isinstance(value, Tensor) and not value.numel() for value in operands):
        return False
    on_a5 = current_chip() is A5
    if name in _BY_SHAPE:
        return _BY_SHAPE[name](arguments, on_a5)
    everywhere, added = _BY_DTYPE[name]
    return not everywhere or _computed_in(name, arguments) not in everywhere + added * on_a5


def _computed_in(name: str, arguments: Arguments) -> torch.dtype:
    if "other" in arguments:
        return torch.result_type(arguments["self"], arguments["other"])
    if arguments.get("dtype") is not None:  # The dispatcher holds it as a number.
        return torch.ops.aten.empty([], dtype=arguments["dtype"], device="meta").dtype
    dtype = arguments["self"].dtype
    if name not in ("sum", "cumsum"):
        return dtype
    if "out" in arguments:
        return arguments["out"].dtype
    return torch.int64 if dtype in (*_INTEGERS, torch.bool) else dtype


def _scatter(arguments: Arguments, on_a5: bool, reduce: str | None = None) -> bool:
    """aclnn_scatter.cpp and scatter_elements.cpp."""
    data, index, source = arguments["self"], arguments["index"], arguments.get("src")
    reduce = arguments.get("reduce", reduce)
    if on_a5:
        if data.dtype == torch.float64:
            return reduce is not None
        return data.is_complex() or (data.dtype == torch.bool and reduce == "multiply")
    if reduce == "multiply" or data.dtype not in (*_SCATTERED, torch.bool):
        return True
    dim = arguments["dim"] % max(data.dim(), 1)
    shapes = [list(t.shape) or [1] for t in (data, index, index if source is None else source)]
    if _scatters_in_place(shapes, dim, data.dtype, reduce, is_number=source is None):
        return False
    if data.dtype == torch.bool:
        return True
    # An index that is expanded along the rows takes ScatterAddWithSorted.
    if data.dim() in (2, 3) and dim != data.dim() - 1 and index.stride()[-2:] == (1, 0):
        return False
    for shape in shapes:
        shape[dim], shape[-1] = shape[-1], shape[dim]
    if any(shape[1:-1] != shapes[0][1:-1] for shape in shapes):
        return True
    # A row may take 50 turns through half of the 192 kB buffer. Halves are widened there.
    held = 96 * 1024 // (6 if data.itemsize == 2 else data.itemsize)
    return shapes[0][-1] > 50 * held


def _scatters_in_place(
    shapes: list[list[int]], dim: int, dtype: torch.dtype, reduce: str | None, is_number: bool
) -> bool:
    """``SupportNoTranspose``, the only way for bool to reach the AI Core."""
    data, index, _ = shapes
    if len(data) < 2 or (reduce and dtype.itemsize == 1) or data[dim] >= 40000:
        return False
    inner = [axis for axis in range(1, len(data)) if axis != dim]
    if any(shape[axis] != data[axis] for shape in shapes for axis in inner):
        return False
    before, after = math.prod(index[:dim]), math.prod(index[dim + 1 :])
    if dim == len(data) - 1:
        return (is_number or dtype == torch.bool) and before >= 48
    is_large = before * after * (data[dim] + 2 * index[dim]) > 30_000_000
    is_narrow, each = dtype.itemsize < 4 and dtype != torch.bool, index[dim] * after
    if dim == 0:
        is_worth = is_large or (index[dim] == 1 and after >= 100_000)
        return after >= 256 and is_worth and not (is_narrow and each < 400_000)
    is_worth = is_large and data[dim] * after >= 16384 and index[dim] >= data[dim] // 256
    return after >= 48 and is_worth and not (is_narrow and each < 6144)


def _gather(arguments: Arguments, on_a5: bool) -> bool:
    """aclnn_gather.cpp and gather_elements.cpp.

    Left out: GatherElementsV2 also takes some inner dimensions whose other sizes differ.
    """
    data, index = arguments["self"], arguments["index"]
    dim = arguments["dim"] % max(data.dim(), 1)
    is_alike = all(n == index.shape[axis] for axis, n in enumerate(data.shape) if axis != dim)
    takes_rows = is_alike and dim == 0 and index.stride() == (1, 0)
    if takes_rows or (is_alike and data.dtype in (*_FLOATS, torch.int32)):
        return False
    if data.dtype not in (*_FLOATS, *_INTEGERS, *[torch.bool] * on_a5):
        return True
    if on_a5 or not data.dim():
        return False
    if data.nbytes >= 2**31 or data.shape[dim] >= 2**30:
        return True
    is_large = data.nbytes > 3000 * 1024 and index.numel() > 2000
    return is_large and not _rows_fit(data, index, dim, is_alike)


def _rows_fit(data: Tensor, index: Tensor, dim: int, is_alike: bool) -> bool:
    """``IsLastAxisSupport``: whether the buffer holds enough rows to fill blocks of 32 bytes."""
    room, block = 190 * 1024, 32 // min(data.itemsize, index.itemsize)
    row, taken = data.shape[dim] * data.itemsize, index.shape[dim]
    needed = row + taken * (data.itemsize + index.itemsize)
    if not is_alike:
        return taken >= block and needed < room
    rows = block // math.gcd(taken, block)
    return rows * needed < room or (rows == 1 and row <= room // 2)


def _index(arguments: Arguments, on_a5: bool) -> bool:
    """aclnn_index.cpp."""
    shapes = _positions(arguments["indices"])
    if _is_empty(shapes):
        return False
    differ = len(set(shapes) - {None}) > 1
    return arguments["self"].dtype not in _COMMON or differ or (_has_gap(shapes) and not on_a5)


def _index_put(arguments: Arguments, on_a5: bool) -> bool:
    """aclnn_index_put_impl.cpp."""
    target, shapes = arguments["self"], _positions(arguments["indices"])
    if _is_empty(shapes):
        return False
    given = [shape for shape in shapes if shape is not None]
    count = math.prod(given[0])
    if target.dtype in (torch.float64, torch.int16) or count > 60_000_000:
        return True
    if on_a5:
        return False
    if len(set(given)) > 1 or _has_gap(shapes):
        return True
    if target.dtype in _ATOMIC:
        return False
    # The AI Core still takes the other dtypes, for up to 100 positions of short rows.
    row, leading = math.prod(target.shape[len(shapes) :]), target.shape[: shapes.index(given[0])]
    if count > 100 or row * math.prod(leading) > 128:
        return True
    return row <= 100 and (row > 70 or target.numel() > 5_400_000)


def _positions(indices: Sequence[Tensor | None]) -> list[tuple[int, ...] | None]:
    """The shape of each dimension's index, once torch_npu has turned masks into positions."""
    shapes: list[tuple[int, ...] | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            shapes.append(None if index is None else tuple(index.shape))
        else:
            shapes += [(_selected(index),)] * index.dim()
    return shapes


def _selected(mask: Tensor) -> int:
    """On shapes alone, a mask without values may select everything."""
    if (planner := runtime.planner()) and not planner.knows(mask):
        return mask.numel()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return int((mask if mask.is_cpu else runtime.on_host(mask)).count_nonzero())


def _is_empty(shapes: list[tuple[int, ...] | None]) -> bool:
    given = [shape for shape in shapes if shape is not None]
    return not given or any(0 in shape for shape in given)


def _has_gap(shapes: list[tuple[int, ...] | None]) -> bool:
    return any(first is not None and second is None for first, second in pairwise(shapes))


_BY_SHAPE: dict[str, Callable[[Arguments, bool], bool]] = {
    "scatter": _scatter,
    "scatter_add": functools.partial(_scatter, reduce="add"),
    "gather": _gather,
    "index": _index,
    "_index_put_impl": _index_put,
}

#: The operators to ask about, each with the dtypes that need no asking. A cumsum widens integers.
AI_CORE_TYPES: dict[str, Types] = {
    f"aten::{name}{form}": types
    for name, types in {
        **{name: everywhere for name, (everywhere, _) in _BY_DTYPE.items()},
        **{name: [] for name in _BY_SHAPE},
        "cumsum": _FLOATS,
    }.items()
    for form in ("", "_")
}
