"""The attributes ("marks") by which Megatron reduces a parameter's gradient and takes its norm.

All follow from how the parameter is sharded, and `mark_sharded` is the one place that says how.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakSet

from torch import nn

from npu_adapter.torch_compat import parameter_slots

Original = Callable[..., Any]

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


def init_column(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    mark_linear(self, COLUMN, kwargs.get("stride", 1))
    _keep_off_the_dense_group(self)


def init_row(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    mark_linear(self, ROW, kwargs.get("stride", 1))
    _keep_off_the_dense_group(self)


def _keep_off_the_dense_group(linear: Any) -> None:
    """On 0.12 a linear has no group of its own, so an expert's would reduce over that one."""
    if linear.is_expert and not hasattr(linear, "tp_group"):
        linear.explicit_expert_comm |= linear.config.tensor_model_parallel_size > 1


def init_embedding(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    mark_sharded(self, {"weight": 0})


def init_attention(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    mark_sharded(self, {"softmax_offset": 0}, self.config)


def init_legacy_experts(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    ranks = self.config.expert_tensor_parallel_size
    mark_sharded(self, {"weight1": 1, "weight2": 0}, self.config, expert_ranks=ranks)


def set_up_tables(original: Original, self: Any) -> None:
    """By this mark the optimizer groups parameters, and both copies of a table must step alike."""
    original(self)
    if getattr(self, "mtp_process", False) and hasattr(self, "embedding"):
        self.embedding.word_embeddings.weight.is_embedding_or_output_parameter = True
        if not self.pre_process:
            STAGES_WITH_A_COPY.add(self)


def look_up(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A linear that adds to the same table's ``main_grad`` must leave autograd's share alone."""
    self.weight.zero_out_wgrad = True
    return original(self, *args, **kwargs)


def keeping_marks(original: Original, self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Around a method that may put new parameters, which have no marks, in place of the old."""
    before = [
        (slots, name, vars(slots[name]))
        for slots in map(parameter_slots, self.modules())
        for name in slots
        if slots[name] is not None
    ]
    result = original(self, *args, **kwargs)
    for slots, name, attributes in before:
        if slots.get(name) is not None and (now := vars(slots[name])) is not attributes:
            for mark, value in attributes.items():
                if isinstance(value, int | str | None):  # Not buffers, such as main_grad.
                    now.setdefault(mark, value)
    return result
