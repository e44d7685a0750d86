"""``torch.cuda.Event`` on torch_npu's, whose constructor lacks the ``external`` argument."""

from __future__ import annotations

from typing import Any

import torch_npu

from npu_adapter.errors import UnsupportedError

_NpuEvent: Any = torch_npu.npu.Event


class _EventType(type(_NpuEvent)):  # type: ignore[misc]
    """Streams make torch_npu's own events, which must count as instances too."""

    def __instancecheck__(cls, value: Any) -> bool:
        return issubclass(type(value), cls)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, _NpuEvent) if cls is Event else super().__subclasscheck__(other)


class Event(_NpuEvent, metaclass=_EventType):
    """Outside graph capture, an external event is an ordinary one."""

    _is_external = False

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        if cls is Event and not external:
            return _NpuEvent(enable_timing, blocking, interprocess)
        event = super().__new__(cls, enable_timing, blocking, interprocess)
        event._is_external = external
        return event

    def record(self, stream: Any = None) -> None:
        self._refuse_capture()
        super().record(stream)

    def wait(self, stream: Any = None) -> None:
        self._refuse_capture()
        super().wait(stream)

    def _refuse_capture(self) -> None:
        if self._is_external and torch_npu.npu.is_current_stream_capturing():
            raise UnsupportedError(
                "a torch.cuda.Event(external=True) cannot be captured in a graph on an NPU. "
                "Run this code without capture."
            )
