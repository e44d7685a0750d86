"""Whether a job that asks for FP8 gets it."""

from __future__ import annotations

import os
import re
from typing import Any

from npu_adapter.log import warn_on_rank_zero
from npu_adapter.mcore.options.declarations import Condition
from npu_adapter.settings import FP8_AS_BF16, read_flag

IN_BF16 = f"set {FP8_AS_BF16}=1 to train this job in bf16"
# What Megatron allows only together with FP8, or would do for it in vain.
_ONLY_WITH_FP8 = [
    "fp8_param",
    "fp8_param_gather",
    "reuse_grad_buf_for_mxfp8_param_ag",
    "first_last_layers_bf16",
    "fp8_dot_product_attention",
    "fp8_multi_head_attention",
    "fp8_output_proj",
    "cross_entropy_mxfp8_grad",
    "moe_router_padding_for_fp8",
    "moe_router_padding_for_quantization",
]


def is_a5() -> bool:
    """By its name: the number of the SoC would initialise a card that the rank has not chosen."""
    import torch_npu

    return bool(re.match(r"Ascend(950|910_95)", torch_npu.npu.get_device_name(0)))


def _cann_is_old(settings: Any) -> bool:
    import torch_npu

    version = re.match(r"(\d+)\.(\d+)", torch_npu.utils.get_cann_version())
    return version is not None and (int(version[1]), int(version[2])) < (9, 1)


ON_A5 = Condition("on an A5", lambda settings: is_a5())
BEFORE_A5 = Condition("on an A2 or A3", lambda settings: not is_a5())
OLD_CANN = Condition("with CANN before 9.1", _cann_is_old)


def use_bf16_if_asked(settings: Any) -> None:
    """Change a config or the parsed arguments in place."""
    if not read_flag(os.environ, FP8_AS_BF16, default=False):
        return
    if getattr(settings, "fp8", None):
        warn_on_rank_zero(
            f"{FP8_AS_BF16}=1: this job asks for FP8, and trains without it. Its losses differ "
            "slightly from those of an FP8 run, and it needs more memory for activations."
        )
        settings.fp8 = None
    for field in _ONLY_WITH_FP8:
        if getattr(settings, field, False):
            setattr(settings, field, False)
