"""The ``group_list`` of the grouped kernels: where each group's rows end, on the device."""

from __future__ import annotations

import weakref
from itertools import accumulate
from typing import Any

import torch
import torch_npu
from torch import Tensor

from npu_adapter.ops.device_cache import device_cache

# A backward pass finds here what its forward pass still holds.
_in_use: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


def group_ends(counts: tuple[int, ...], device: torch.device) -> Tensor:
    """The cumulative sums of `counts`. The host does not wait, and equal calls share a tensor."""
    # Another stream could read it before it has been written, or after it has been freed.
    stream = torch_npu.npu.current_stream(device).stream_id
    if len(counts) == 1:
        return _one_end(counts[0], device, stream)
    return _ends(counts, device, stream)


@device_cache(maxsize=8)
def _one_end(rows: int, device: torch.device, stream: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.full([1], rows, dtype=torch.int64, device=device)


@device_cache(maxsize=2)
def _ends(counts: tuple[int, ...], device: torch.device, stream: int) -> Tensor:
    ends = _in_use.get((counts, device, stream))
    if ends is None:
        ends = _in_use[counts, device, stream] = upload(list(accumulate(counts)), device)
    return ends


def upload(numbers: list[int], device: torch.device) -> Tensor:
    """From pinned memory, since a copy from any other makes the host wait for the stream."""
    with torch.inference_mode(False):
        on_host = torch.tensor(numbers, dtype=torch.int64, device="cpu").pin_memory()
        return on_host.to(device, non_blocking=True)
