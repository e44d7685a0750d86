"""Parameters that are cut over the grid: their marks, their gradients and their checkpoints."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.tp_2d.grid import Axis


@dataclasses.dataclass(frozen=True)
class Layout:
    """The axis that cuts each dimension of a parameter, and the axis that holds copies of it."""

    cuts: tuple[Axis, ...]
    copies: Axis | None = None


class Sharded2D(nn.Module):
    """A module whose own parameters each have a `Layout`."""

    def __init__(self) -> None:
        super().__init__()
        self.layouts: dict[str, Layout] = {}

    def add_shard(self, name: str, values: Tensor, layout: Layout, stride: int = 1) -> None:
        parameter = values if isinstance(values, nn.Parameter) else nn.Parameter(values)
        # The gradient norm counts a marked parameter on every rank, and another on rank 0 alone.
        # Marking the first copy only therefore counts each shard once.
        first_copy = layout.copies is None or layout.copies.index == 0
        vars(parameter).update(
            tensor_model_parallel=first_copy, partition_dim=0, partition_stride=stride
        )
        self.register_parameter(name, parameter)
        self.layouts[name] = layout

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Sequence[Any] = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Describe each shard as a piece of the tensor that stock Megatron saves."""
        from megatron.core import parallel_state
        from megatron.core.dist_checkpointing.mapping import ShardedTensor

        replicas = (metadata or {}).get("dp_cp_group") or parallel_state.get_data_parallel_group(
            with_context_parallel=True
        )
        leading = len(sharded_offsets)
        return {
            prefix + name: ShardedTensor.from_rank_offsets(
                prefix + name,
                getattr(self, name),
                *sharded_offsets,
                *((leading + dim, cut.index, cut.size) for dim, cut in enumerate(layout.cuts)),
                replica_id=(0, layout.copies.index if layout.copies else 0, replicas.rank()),
                prepend_axis_num=leading,
            )
            for name, layout in self.layouts.items()
        }


@torch.no_grad()
def sum_copies_gradients(chunks: Iterable[nn.Module]) -> None:
    """Each copy of a norm or a bias has seen other tokens or heads. One all-reduce per axis."""
    gradients: dict[tuple[Axis, torch.dtype], dict[int, Tensor]] = defaultdict(dict)
    for chunk in chunks:
        for module in chunk.modules():
            if not isinstance(module, Sharded2D):
                continue
            for name, layout in module.layouts.items():
                parameter = getattr(module, name)
                _refuse_fsdp(parameter)
                gradient = getattr(parameter, "main_grad", parameter.grad)
                if gradient is not None and layout.copies and layout.copies.size > 1:
                    gradients[layout.copies, gradient.dtype][id(parameter)] = gradient
    for (axis, _), found in gradients.items():
        parts = list(found.values())
        total = torch.cat(parts)
        dist.all_reduce(total, group=axis.group)
        torch._foreach_copy_(parts, total.split([len(part) for part in parts]))


def keep_column_cut(factory: Any, weight: Any) -> Any:
    """Megatron splits a gated weight into gate and up, and forgets any cut but that of the rows."""
    if len(weight.local_shape) != 2 or weight.axis_fragmentations[-1] == 1:
        return factory
    fields = "global_shape", "global_offset", "axis_fragmentations"

    def with_cut(half: Any) -> Any:
        return dataclasses.replace(
            half, **{f: (*getattr(half, f)[:-1], getattr(weight, f)[-1]) for f in fields}
        )

    def build(*args: Any, **kwargs: Any) -> list[Any]:
        return [with_cut(half) for half in factory.build_fn(*args, **kwargs)]

    return dataclasses.replace(factory, build_fn=build)


def _refuse_fsdp(parameter: Tensor) -> None:
    if hasattr(parameter, "device_mesh") or hasattr(parameter, "__fsdp_param__"):
        raise UnsupportedError(
            "2D tensor parallelism does not work with FSDP. Use Megatron's "
            "DistributedDataParallel and distributed optimizer, or turn off tp_2d."
        )
