"""torchft's stream helpers and staging, on an NPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch_npu
from torch import accelerator

from npu_adapter.patching.in_call import Original


def get_stream_context(original: Original, stream: Any) -> Any:
    on_npu = stream is not None and stream.device.type == "npu"
    return _on_stream(stream) if on_npu else original(stream)


@contextmanager
def _on_stream(stream: Any) -> Iterator[None]:
    # torchft holds plain torch.Stream objects, and enters one from several threads at once.
    before = accelerator.current_stream()
    accelerator.set_stream(stream)
    try:
        yield
    finally:
        accelerator.set_stream(before)


def record_event() -> None:
    torch_npu.npu.current_stream().record_event()


def synchronize() -> None:
    torch_npu.npu.current_stream().synchronize()


def to_cpu(original: Original, values: list[Any], pin_memory: bool) -> list[Any]:
    on_npu = [isinstance(v, torch.Tensor) and v.device.type == "npu" for v in values]
    if any(on_npu):
        # The copies run on the transport's stream, which does not wait for the optimizer's.
        torch_npu.npu.synchronize()
    staged = [v.cpu() if moved else v for v, moved in zip(values, on_npu, strict=True)]
    return original(staged, pin_memory)
