"""The default generators."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from npu_adapter.emulator.release import IS_2_10

from ._device import _get_device_index, _lazy_call, _lazy_init, _npu, is_initialized

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def _generator(device: Any = None) -> torch.Generator:
    """An index of -1 means the last device here, not the current one."""
    _lazy_init()
    return _npu.default_generators[_get_device_index(device, optional=True)]


def _as_named(device: Any) -> Any:
    """2.10 refuses a negative index, and takes a device of any type for an NPU."""
    if not IS_2_10:
        return device
    return (
        torch.device("npu", device).index if isinstance(device, int) else torch.device(device).index
    )


def get_rng_state(device: Any = "npu") -> torch.Tensor:
    return _generator(_as_named(device)).get_state()


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(_npu.device_count())]


def set_rng_state(new_state: torch.Tensor, device: Any = "npu") -> None:
    state = new_state if is_initialized() else new_state.clone()
    device = _as_named(device)
    _lazy_call(lambda: _generator(device).set_state(state))


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    seed = int(seed)
    _lazy_call(lambda: _generator().manual_seed(seed))


def manual_seed_all(seed: int) -> None:
    seed = int(seed)
    _lazy_call(lambda: [generator.manual_seed(seed) for generator in _npu.default_generators])


def seed() -> None:
    _lazy_call(lambda: _generator().seed())


def seed_all() -> None:
    manual_seed_all(torch.Generator("cpu").seed())


def initial_seed() -> int:
    return _generator().initial_seed()
