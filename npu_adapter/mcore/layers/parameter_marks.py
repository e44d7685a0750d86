"""The attributes ("marks") by which Megatron reduces a parameter's gradient and takes its norm.

All follow from how the parameter is sharded, and `mark_sharded` is the one place that says how.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from torch import nn

#: The axes that Megatron's tensor-parallel linears split, as in their ``sharded_state_dict``.
COLUMN, ROW = {"weight": 0, "bias": 0}, {"weight": 1}
#: Stages whose embedding is in another optimizer group than stock Megatron saves it in.
STAGES_WITH_A_COPY: WeakSet[Any] = WeakSet()


def mark_sharded(
    module: nn.Module,
    axes: Mapping[str, int],
    config: Any = None,
    *,
    expert_ranks: int | None = None,
    stride: int = 1,
) -> None:
    """Mark the module's own parameters.

    Args:
        axes: The axis of each that is split over the tensor-parallel ranks. The others are whole.
        config: Needed if any is whole, or an expert's.
        expert_ranks: For an expert, the size of its own tensor-parallel group.
    """
    for name, parameter in module.named_parameters(recurse=False):
        marks, axis = vars(parameter), axes.get(name)
        if expert_ranks is None:
            marks["allreduce"] = True
            if axis is None:
                # With a share of the sequence each, the ranks must sum their gradients.
                marks["sequence_parallel"] = config.sequence_parallel
        else:
            dense_ranks = config.tensor_model_parallel_size
            is_replicated_as_dense = (
                config.expert_model_parallel_size == 1 and expert_ranks == dense_ranks
            )
            # The dispatcher brings an expert all its tokens, and the next rank may hold another.
            marks.update(allreduce=is_replicated_as_dense, sequence_parallel=False)
            if axis is None and expert_ranks == 1 < dense_ranks:
                axis = 0  # Or the gradient norm would count it on the first dense rank only.
        if axis is not None:
            marks.update(tensor_model_parallel=True, partition_dim=axis)
            marks.setdefault("partition_stride", stride)
        elif parameter.dim() > 1:
            marks["tensor_model_parallel"] = False  # Weight bridges read it from every matrix.


def mark_linear(linear: Any, axes: Mapping[str, int], stride: int = 1) -> None:
    """For Megatron's two linears, and those derived from them."""
    ranks = linear.config.expert_tensor_parallel_size if linear.is_expert else None
    mark_sharded(linear, axes, linear.config, expert_ranks=ranks, stride=stride)
