"""Where a new parameter is created."""

from __future__ import annotations

from typing import Any, TypedDict

import torch


class Placement(TypedDict):
    device: str
    dtype: torch.dtype


def placement(config: Any) -> Placement:
    """The device and dtype that TransformerEngine's layers get from this config."""
    device = "cpu" if config.use_cpu_initialization else "npu"
    if getattr(config, "init_model_with_meta_device", False):
        device = "meta"
    return {"device": device, "dtype": config.params_dtype}
