"""One rank's device memory: its peak, what it consists of, and its course over a step."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter import emulator
from npu_adapter.emulator.shapes import held_bytes

_POINTS = 400


class Memory:
    def __init__(self) -> None:
        self.optimizers: dict[int, torch.optim.Optimizer] = {}
        self._course: list[int] = []
        self._before_backward = 0
        self._in_backward = False
        self._last_in_backward = 0
        self._record: dict[str, Any] = {}

    def sample(self) -> None:
        in_backward = torch._C._current_graph_task_id() != -1
        if in_backward and not self._in_backward and self._course:
            self._before_backward = max(self._before_backward, held_bytes())
        self._in_backward = in_backward
        if in_backward:
            self._last_in_backward = len(self._course)
        self._course.append(held_bytes())

    def after_first_step(self) -> None:
        self._course.clear()
        self._record["first_step"] = {
            "allocated_bytes": torch_npu.npu.memory_allocated(),
            "peak_bytes": torch_npu.npu.max_memory_allocated(),
        }

    def after_steady_step(self) -> None:
        peak, at_rest = emulator.usage().peak_memory, held_bytes()
        parameters = [p for p in gc.get_objects() if issubclass(type(p), torch.nn.Parameter)]
        state: list[Any] = []
        for optimizer in self.optimizers.values():
            state += [master for group in optimizer.param_groups for master in group["params"]]
            state += [value for entry in optimizer.state.values() for value in entry.values()]
        seen: set[int] = set()
        parts = {
            "weights": _bytes(parameters, seen),
            "gradients": _bytes((getattr(p, "main_grad", p.grad) for p in parameters), seen),
            "optimizer": _bytes(state, seen),
        }
        # What the step's last operators still hold is not at rest.
        at_rest = min(at_rest, max(sum(parts.values()), min(self._course, default=0)))
        room = peak - sum(parts.values())
        parts["activations"] = max(0, min(room, self._before_backward - at_rest))
        parts["temporaries"] = peak - sum(parts.values())
        stride = -(-len(self._course) // _POINTS) or 1
        course = [max(self._course[i : i + stride]) for i in range(0, len(self._course), stride)]
        self._record.update(peak_memory_bytes=peak, memory_bytes=parts, memory_over_step=course)
        self._record["activations_over_step"] = [
            max(0, min(held - at_rest, parts["activations"]))
            * (point * stride <= self._last_in_backward)
            for point, held in enumerate(course)
        ]

    def record(self) -> dict[str, Any]:
        return self._record


def _bytes(tensors: Iterable[Any], seen: set[int]) -> int:
    """Each storage counts once, for the first part that holds it."""
    total = 0
    for tensor in tensors:
        tensor = getattr(tensor, "_local_tensor", tensor)
        if isinstance(tensor, Tensor) and tensor.device.type == "npu":
            storage = tensor.untyped_storage()
            total += 0 if storage.data_ptr() in seen else storage.nbytes()
            seen.add(storage.data_ptr())
    return total
