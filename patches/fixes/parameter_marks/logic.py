"""Marks the parameters of Megatron's own layers."""

from typing import Any

from torch import nn

from npu_adapter.mcore.layers.parameter_marks import COLUMN, ROW, mark_linear, mark_sharded
from npu_adapter.patching import Original
from npu_adapter.torch_compat import parameter_slots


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
