"""Reads and sets the state of an NPU's default generator."""

from __future__ import annotations

from typing import Any

import torch
import torch_npu

from npu_adapter.errors import AdapterError
from npu_adapter.forwarding.devices import to_npu

# A seed and an offset, or the seed alone.
_STATE_SIZES = (16, 8)


def get_state(device: Any = "npu", clone: bool = False, graph_safe: bool = False) -> Any:
    torch_npu.npu._lazy_init()
    generator = _generator(_index(device))
    if not graph_safe:
        return generator.get_state()
    return generator.clone_state() if clone else generator.graphsafe_get_state()


def set_state(new_state: Any, device: Any = -1, graph_safe: bool = False) -> None:
    # Checked now: torch_npu turns a failure in a queued call into a NameError.
    index = _index(device)
    if not graph_safe:
        new_state = _checked(new_state)
    elif not isinstance(new_state, torch.Generator):
        raise AdapterError(
            f"A graph-safe RNG state is a torch.Generator, not a {type(new_state).__name__}. "
            "Pass graph_safe=False for a state that was read without it."
        )

    def store() -> None:
        generator = _generator(index)
        (generator.graphsafe_set_state if graph_safe else generator.set_state)(new_state)

    torch_npu.npu._lazy_call(store)


def _index(device: Any) -> int | None:
    """None is the current device. So is -1, which torch_npu would take for the last."""
    if device is None or isinstance(device, int):
        return None if device == -1 else device
    device = torch.device(to_npu(device))
    if device.type != "npu":
        raise AdapterError(f"{device} has no NPU generator. Pass an NPU, its index, or -1.")
    return device.index


def _generator(index: int | None) -> Any:
    generators = torch_npu.npu.default_generators
    return generators[torch_npu.npu.current_device() if index is None else index]


def _checked(state: Any) -> torch.Tensor:
    if not isinstance(state, torch.Tensor) or state.dtype != torch.uint8:
        found = state.dtype if isinstance(state, torch.Tensor) else type(state).__name__
        raise AdapterError(
            f"An RNG state is a uint8 tensor, not {found}. Pass what get_rng_state returned, "
            "with the same graph_safe."
        )
    if state.numel() not in _STATE_SIZES:
        raise AdapterError(
            f"This RNG state has {state.numel()} bytes, and an NPU's has 16, so it comes from "
            "another kind of device or an old PyTorch. Load the checkpoint without its RNG state "
            "(--no-load-rng) and seed afresh."
        )
    # A queued call runs later, when the caller may have reused the tensor.
    return state.to("cpu", copy=not torch_npu.npu.is_initialized())
