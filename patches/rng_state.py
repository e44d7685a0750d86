"""Megatron's RNG tracker and activation recomputation swap the device generator's state through
CUDA's private functions. torch_npu's differ: its generators appear late, -1 means the last
device, and a bad state fails long after the call.

Retire it when Megatron reaches generators through ``torch.accelerator``.
"""

from collections.abc import Iterator
from typing import Any

from npu_adapter.patch import Patch, Target


def _getter(original: Any) -> Any:
    from npu_adapter.rng import get_state

    return get_state


def _setter(original: Any) -> Any:
    from npu_adapter.rng import set_state

    return set_state


def _targets(module: str, since: str | None = None) -> Iterator[Target]:
    get, put = ["device", "clone", "graph_safe"], ["new_state", "device", "graph_safe"]
    yield Target(f"{module}:_get_cuda_rng_state", _getter, parameters=get, since=since)
    yield Target(f"{module}:_set_cuda_rng_state", _setter, parameters=put, since=since)


PATCH = Patch(
    "rng_state",
    "Gets and sets the NPU generator's state for the RNG tracker and for recomputation.",
    [
        *_targets("megatron.core.tensor_parallel.random"),
        *_targets("megatron.core.distributed.fsdp.src.megatron_fsdp.utils", since="0.14"),
    ],
)
