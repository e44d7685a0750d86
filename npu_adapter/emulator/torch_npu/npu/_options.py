"""Options that choose among CANN's kernels and layouts. They are kept, and change no result."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from ._device import _lazy_init, is_initialized, synchronize

__all__ = ["config", "conv", "is_jit_compile_false", "matmul", "set_compile_mode", "set_option"]

_options: dict[str, Any] = {}


def set_option(option: dict[str, Any]) -> None:
    if not isinstance(option, dict):
        raise TypeError("npu option must be a dict.")
    _options.update(option)


def set_compile_mode(jit_compile: bool = False) -> None:
    if is_initialized():
        synchronize()
    set_option({"jitCompile": "enable" if jit_compile else "disable"})


def is_jit_compile_false() -> bool:
    _lazy_init()
    return _options.get("jitCompile") != "enable"


class _Config:
    """``allow_internal_format`` can be set but not read, as on a card."""

    def __setattr__(self, name: str, value: Any) -> None:
        _options[name] = value


config = _Config()
matmul, conv = SimpleNamespace(allow_hf32=False), SimpleNamespace(allow_hf32=True)
