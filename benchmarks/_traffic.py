"""The bytes that operators other than matmuls read and write, if no cache helps."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from npu_adapter import emulator

# These are bound by their arithmetic, which the roofline takes from the model's sizes.
_MATMULS = ("mm", "bmm", "addmm", "addmm_", "baddbmm")
_FUSED_MATMULS = ("matmul", "gmm", "fusion_attention")
_FILLS = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
_OVERWRITES = ("copy_", "zero_", "fill_", "_foreach_copy_", "_foreach_zero_")
# These touch the rows that they are given, and not the whole table. A scatter touches it all.
_READS_ROWS = ("index", "index_select", "gather", "embedding")
_WRITES_ROWS = ("index_add_", "index_put_", "_index_put_impl_")


class Traffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0
        #: Copies to the device for which the host does not wait.
        self.pinned_uploads = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = emulator.usage().launches
        result = op(*args, **(kwargs or {}))
        launched = emulator.usage().launches - before
        named = dict(zip((formal.name for formal in op._schema.arguments), args, strict=False))
        named.update(kwargs or {})
        if launched["copy_to_device"] and named.get("non_blocking"):
            self.pinned_uploads += named.get("src", args[0]).is_pinned()
        if launched and op.namespace != "c10d":
            self.bytes += _moved(op, named, result)
            if launched["contiguous"] and "matmul" not in op.__name__:
                # A fused kernel first makes a dense copy of a strided operand.
                self.bytes += 2 * _bytes([t for t in _tensors(named) if not t.is_contiguous()])
        return result


def _moved(op: Any, named: dict[str, Any], result: Any) -> int:
    name = op.overloadpacket.__name__
    if name in _MATMULS or any(part in name for part in _FUSED_MATMULS):
        return 0
    given = _tensors(named)
    made = _bytes([t for t in _tensors(result) if all(t is not other for other in given)])
    if name in _FILLS:
        return made
    if name in _READS_ROWS:
        return 2 * made + _bytes(given[1:])
    if name in _WRITES_ROWS:
        return 2 * _bytes(given[1:])
    total = made + (_narrowing(named, result) if name in ("mul", "mul_") else 0)
    for formal in op._schema.arguments:
        # Adam's schema lets it unscale the gradients, which the NPU's kernel never does.
        is_written = formal.is_write and (name, formal.name) != ("_fused_adamw_", "grads")
        is_read = not (is_written and (formal.is_out or name in _OVERWRITES))
        total += _bytes(_tensors(named.get(formal.name))) * (is_read + is_written)
    return total


def _narrowing(named: dict[str, Any], result: Tensor) -> int:
    """CANN writes a product in the wider dtype of its operands, and reads it again for a cast."""
    wide = torch.result_type(named["self"], named["other"])
    return 0 if wide == result.dtype else 2 * wide.itemsize * result.numel()


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _bytes(tensors: list[Tensor]) -> int:
    """A broadcast dimension is read once."""
    return sum(
        t.itemsize
        * math.prod(n if step else min(n, 1) for n, step in zip(t.shape, t.stride(), strict=True))
        for t in tensors
        if t.device.type == "npu"
    )
