"""The grid of tensor-parallel ranks, r = j·X + i, and the process groups along its two axes."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from npu_adapter import torch_compat
from npu_adapter.errors import UnsupportedError

_MINDSPEED_STATE = (
    "mindspeed.core.tensor_parallel.tp_2d.parallel_state_2d",
    "mindspeed.core.parallel_state",
    "megatron.core.parallel_state",
)
_MINDSPEED_GETTERS = (
    "get_tensor_model_parallel_group_for_nd1_dim1",
    "get_tensor_model_parallel_group_for_nd1_dim2",
)

# Keyed by the tensor-parallel group, so that initialising Megatron again starts afresh.
_groups: weakref.WeakKeyDictionary[Any, dict[range, Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Axis:
    """One line of the grid. It holds no group, so modules stay copyable.

    Attributes:
        members: The tensor-parallel ranks on the line.
        index: This rank's place among them.
    """

    members: range
    index: int

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def group(self) -> Any:
        """Made on first use, by the members alone: they are about to meet in a collective."""
        whole = _tensor_parallel_group()
        known = _groups.setdefault(whole, {})
        if self.members not in known:
            known[self.members] = _group_of(whole, self.members)
        return known[self.members]


@dataclass(frozen=True)
class Grid:
    x: Axis
    y: Axis
    whole: Axis


def grid_sizes(config: Any) -> tuple[int, int]:
    """Return `tp_x` and `tp_y` of a config, or of parsed arguments."""
    x, y = getattr(config, "tp_x", 1), getattr(config, "tp_y", 1)
    if not all(type(size) is int and size > 0 for size in (x, y)):
        raise UnsupportedError(
            f"tp_x is {x!r} and tp_y is {y!r}. Set both to whole numbers of at least 1."
        )
    return x, y


def require_product(x: int, y: int, ranks: int) -> None:
    if x * y != ranks:
        raise UnsupportedError(
            f"tp_x ({x}) times tp_y ({y}) is {x * y}, but the tensor-parallel size is {ranks}. "
            "Make the two equal."
        )


def require_multiple(name: str, value: int, axis: str, size: int) -> None:
    if value % size:
        raise UnsupportedError(
            f"2D tensor parallelism splits {name} ({value}) over {axis} ({size}), which does not "
            f"divide it. Make it a multiple of {size}, or choose another grid."
        )


def grid_of(config: Any) -> Grid:
    """Place this rank on the grid that the config asks for. Nothing is communicated."""
    x, y = grid_sizes(config)
    whole = _tensor_parallel_group()
    require_product(x, y, whole.size())
    j, i = divmod(whole.rank(), x)
    return Grid(
        x=Axis(range(j * x, (j + 1) * x), i),
        y=Axis(range(i, x * y, x), j),
        whole=Axis(range(x * y), whole.rank()),
    )


def _tensor_parallel_group() -> Any:
    from megatron.core import parallel_state

    group = parallel_state.get_tensor_model_parallel_group(check_initialized=False)
    if group is None:
        raise UnsupportedError(
            "2D tensor parallelism needs Megatron's tensor-parallel group. "
            "Call initialize_model_parallel first."
        )
    return group


def _group_of(whole: Any, members: range) -> Any:
    from megatron.core import parallel_state

    ranks = [dist.get_global_rank(whole, member) for member in members]
    for group in [*_mindspeed_groups(), whole]:
        if dist.get_process_group_ranks(group) == ranks:
            return group
    name = f"{whole.group_name}_2d_{members.start}_{members.stop}_{members.step}"
    # torch names such a group after the number of groups that each member already belongs to.
    # Where those differ, the members wait for each other under different names for ever.
    with torch_compat.new_groups_named(name):
        return parallel_state.create_group(
            ranks,
            timeout=torch_compat.timeout_of(whole, "npu"),
            backend=dist.get_backend(whole),
            use_local_synchronization=True,
            group_desc="TENSOR_MODEL_PARALLEL_2D_GROUP",
        )


def _mindspeed_groups() -> list[Any]:
    modules = [sys.modules.get(name) for name in _MINDSPEED_STATE]
    getters = [getattr(module, name, None) for module in modules for name in _MINDSPEED_GETTERS]
    groups = [get(check_initialized=False) for get in getters if get]
    return [group for group in groups if group is not None]
