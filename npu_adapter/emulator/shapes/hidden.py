"""The casts and copies that CANN runs inside one aclnn call, as the bytes of each such pass.

From the sources for A2 and A3 in ops-math and ops-nn: aclnn_mul, aclnn_add, aclnn_sub,
aclnn_addcmul, aclnn_copy, aclnn_reduce_sum, aclnn_cat, aclnn_stack, aclnn_convolution and its
backward, and contiguous.cpp.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# These kernels read operands of two dtypes as they are. Their result is the wider all the same.
_READS_MIXED = ("mul", "add", "add_")
# A longer list is joined in groups, and the groups are joined again.
_MOST_JOINED, _MOST_JOINED_BY_ROWS = 32, 512


def in_copy(source: Tensor, target: Tensor) -> int:
    """Gathering, casting and scattering are a kernel each, and the copy is the first of them."""
    if source.is_cpu or target.is_cpu or not source.dim():
        return 0
    scatters = not target.is_contiguous() and target.stride() != source.stride()
    kernels = (not source.is_contiguous()) + (source.dtype != target.dtype) + scatters
    return max(kernels - 1, 0) * 2 * min(source.nbytes, target.nbytes)


def in_matmul(read: Sequence[Tensor]) -> int:
    """A matmul takes a transposed operand as it is, and a dense copy of any other strided one."""
    return _dense_copies([t for t in _arrays(read) if t.dim() == 1 or not t.mT.is_contiguous()])


def in_operator(
    operator: Any,
    arguments: Mapping[str, Any],
    read: Sequence[Tensor],
    changed: Sequence[Tensor],
    made: Sequence[Tensor],
) -> int:
    """`changed` are the arguments that it writes to, and `made` its new results."""
    name, read, written = operator.overloadpacket.__name__, _arrays(read), [*changed, *made]
    if name.startswith(("_foreach", "_fused_adam")) or not written:
        return 0
    result = written[0]
    if name in ("copy_", "_to_copy", "clone"):
        return in_copy(read[-1], result) if read else 0
    takes_broadcasts = name.startswith(("gather", "scatter"))
    moved = _dense_copies([t for t in read if not (takes_broadcasts and 0 in t.stride())])
    moved += _dense_copies(changed)
    if torch.Tag.pointwise in operator.tags:
        return moved + _pointwise_casts(name, read, result)
    if name in ("sum", "mean") and read and read[0].dtype != result.dtype:
        return moved + 2 * min(result.itemsize, 4) * read[0].numel()
    if name in ("cat", "stack"):
        by_rows = name == "cat" and not arguments.get("dim")
        most = _MOST_JOINED_BY_ROWS if by_rows else _MOST_JOINED
        return moved + 2 * result.nbytes * (len(read) > most)
    if name.startswith("convolution"):  # Each operand changes to or from the cube's format.
        return moved + 2 * sum(t.nbytes for t in (*read, *made) if t.dim() > 1)
    if name == "npu_moe_token_permute_with_routing_map":  # It transposes the map and the weights.
        return moved + 2 * sum(t.nbytes for t in read[1:])
    return moved


def _pointwise_casts(name: str, read: Sequence[Tensor], result: Tensor) -> int:
    """The kernel works in the widest dtype of its operands, which are cast to and from that."""
    floats = [t for t in read if t.is_floating_point()]
    if not floats or not result.is_floating_point():
        return 0
    width = max(t.itemsize for t in floats)
    cast = [] if name in _READS_MIXED else [t for t in floats if t.itemsize < width]
    if name.startswith(("mul", "add")):
        cast += [t for t in read if not t.is_floating_point()]
    if result.itemsize != width:
        cast.append(result)
    return 2 * width * sum(t.numel() for t in cast)


def _arrays(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [t for t in tensors if t.dim() and not t.is_cpu]


def _dense_copies(tensors: Sequence[Tensor]) -> int:
    return 2 * sum(t.nbytes for t in tensors if not t.is_contiguous())
