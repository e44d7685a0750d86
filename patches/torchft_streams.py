"""torchft's stream helpers know CUDA and XPU. On an NPU two of them do nothing, so a step could be
committed before its kernels have run, and the third fails in torch.cuda.

Retire it when they use torch.accelerator.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from npu_adapter.patch import Patch, Target


@contextmanager
def _on_stream(stream: Any) -> Iterator[None]:
    # torchft holds plain torch.Stream objects, and enters one from several threads at once.
    from torch import accelerator

    before = accelerator.current_stream()
    accelerator.set_stream(stream)
    try:
        yield
    finally:
        accelerator.set_stream(before)


def _stream_context(original: Any) -> Any:
    def get_stream_context(stream: Any) -> Any:
        on_npu = stream is not None and stream.device.type == "npu"
        return _on_stream(stream) if on_npu else original(stream)

    return get_stream_context


def record_event() -> None:
    import torch_npu

    torch_npu.npu.current_stream().record_event()


def synchronize() -> None:
    import torch_npu

    torch_npu.npu.current_stream().synchronize()


PATCH = Patch(
    "torchft_streams",
    "Makes torchft switch, record and wait for NPU streams.",
    [
        Target("torchft.utils:get_stream_context", _stream_context, parameters=["stream"]),
        Target("torchft.utils:record_event", lambda _: record_event, parameters=[]),
        Target("torchft.utils:synchronize", lambda _: synchronize, parameters=[]),
    ],
)
