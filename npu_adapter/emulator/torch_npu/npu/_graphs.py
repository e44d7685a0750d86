"""Graph capture. The names exist, as annotations need them, but nothing can be captured."""

from __future__ import annotations

from typing import Any, NoReturn

import torch

from npu_adapter.errors import UnsupportedError

__all__ = ["NPUGraph", "graph", "graph_pool_handle", "is_current_stream_capturing"]


def not_emulated(feature: str) -> NoReturn:
    raise UnsupportedError(f"the emulator has no {feature}. Turn that off, or use a real NPU.")


class NPUGraph:
    def __init__(self) -> None:
        not_emulated("graph capture")

    def register_generator_state(self, generator: torch.Generator) -> None:
        not_emulated("graph capture")


class graph:
    def __init__(self, npu_graph: NPUGraph, *args: Any, **kwargs: Any) -> None:
        not_emulated("graph capture")


def graph_pool_handle() -> NoReturn:
    not_emulated("graph capture")


def is_current_stream_capturing() -> bool:
    return False
