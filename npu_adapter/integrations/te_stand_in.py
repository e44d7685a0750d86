"""What a framework gets for ``import transformer_engine``."""

from __future__ import annotations

import contextlib
from types import ModuleType
from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.translation.stand_ins import module


def transformer_engine() -> ModuleType:
    pytorch = module(
        "transformer_engine.pytorch", fp8_autocast=_without_fp8, fp8_model_init=_without_fp8
    )
    return module("transformer_engine", pytorch=pytorch)


def _without_fp8(enabled: bool = True, **recipe: Any) -> contextlib.nullcontext[None]:
    if enabled:
        raise UnsupportedError("FP8 needs NVIDIA's TransformerEngine. Train in bf16 or fp16.")
    return contextlib.nullcontext()
