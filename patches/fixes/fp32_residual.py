"""Megatron rounds an fp32 residual to the layer's type, as it should only under autocast."""

import functools
from typing import Any

from npu_adapter.mcore.options.declarations import CheckConfig
from npu_adapter.patching import Fix, Original, Patch, Target, deferred

_DROPOUT = "megatron.core.fusions.fused_bias_dropout"

PATCH = Patch(
    "fp32_residual",
    "Keeps the residual in fp32 under --fp32-residual-connection.",
    [
        Target(
            f"{_DROPOUT}:_bias_dropout_add_func(x_with_bias, residual, prob, training)",
            deferred(f"{__name__}:adding_in_fp32"),
            until="0.16",
        )
    ],
    options=[CheckConfig(f"{__name__}:send_residual_in_fp32")],
    fix=Fix(["#3504"], "--fp32-residual-connection ends at the first sum."),
)


def adding_in_fp32(original: Original) -> Original:
    import torch

    @functools.wraps(original)
    def add(x_with_bias: Any, residual: Any, *args: Any) -> Any:
        x, bias = x_with_bias
        is_wider = x.dtype != residual.dtype == torch.float32
        if is_wider and not torch.is_autocast_enabled(x.device.type):
            x_with_bias = x.float(), None if bias is None else bias.float()
        return original(x_with_bias, residual, *args)

    return add


def send_residual_in_fp32(config: Any) -> None:
    import torch

    if config.fp32_residual_connection and config.pipeline_dtype is not None:
        config.pipeline_dtype = torch.float32
