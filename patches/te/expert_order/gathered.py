"""The gathered state of ``--ckpt-format torch`` and ``dp_zero_gather_scatter``: flat buffers.

They name no parameter. But they hold the master weights, which round to the model's weights in the
same checkpoint only when they are read in the right order.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.checkpoint.agreement import failing_together
from npu_adapter.mcore.optimizer import expert_order
from npu_adapter.mcore.optimizer.atomic_load import refuse
from npu_adapter.mcore.optimizer.expert_order import Layout, earlier_layout, live_layout
from npu_adapter.patching import Original

_SAMPLE = 256


def load(original: Original, self: Any, state_dict: Any, **kwargs: Any) -> Any:
    layouts = [earlier_layout(self, buffer) for buffer in self.buffers]
    group = self.data_parallel_group_gloo
    if not any(layouts) or group is None or kwargs.get("update_legacy_format"):
        return original(self, state_dict, **kwargs)
    # Only the first rank has the state, and the others would wait for it.
    with failing_together(group):
        if group.rank() == 0 and isinstance(state_dict, dict):
            state_dict = _in_live_order(state_dict, self.buffers, layouts)
    return original(self, state_dict, **kwargs)


def _in_live_order(
    state: dict[Any, Any], buffers: list[Any], layouts: list[Layout | None]
) -> dict[Any, Any]:
    state = dict(state)
    for index, (buffer, earlier) in enumerate(zip(buffers, layouts, strict=True)):
        # One entry, under a dtype key whose spelling changes with the release.
        entries: dict[Any, Any] = state.get(index) or {None: {}}
        dtype, tensors = next(iter(entries.items()))
        live, masters = live_layout(buffer), tensors.get("param", ())
        if earlier is None or len(masters) not in (sum(live.sizes), sum(earlier.sizes)):
            continue  # A state of another size is refused further in.
        is_earlier = _holds_the_weights(masters, earlier)
        if is_earlier == _holds_the_weights(masters, live):
            raise refuse(
                "only the model's weights tell in which order it holds the grouped experts' "
                "weights and biases, and they do not settle it. Load the same checkpoint's weights "
                "first"
            )
        if is_earlier:
            moved = {
                name: _moved(value, earlier, live)
                for name, value in tensors.items()
                if isinstance(value, Tensor) and value.shape == masters.shape
            }
            state[index] = {dtype: {**tensors, **moved, "numel_unpadded": sum(live.sizes)}}
            expert_order.announce()
    return state


def _holds_the_weights(masters: Tensor, layout: Layout) -> bool:
    if len(masters) != sum(layout.sizes):
        return False
    for param, start in layout.offsets().items():
        if expert_order.grouped_index(param) is not None:
            weights = param.detach().view(-1)[:_SAMPLE].cpu()
            if not torch.equal(masters[start : start + len(weights)].to(weights), weights):
                return False
    return True


def _moved(flat: Tensor, source: Layout, target: Layout) -> Tensor:
    moved, starts = flat.new_zeros(sum(target.sizes)), source.offsets()
    for param, start in target.offsets().items():
        moved[start : start + param.numel()] = flat[starts[param] : starts[param] + param.numel()]
    return moved
