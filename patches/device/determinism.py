"""Megatron's deterministic mode knows NCCL and NVIDIA's kernels: it demands NCCL_ALGO, refuses
flash attention, and as a config field leaves the rest to TransformerEngine. On an NPU, the backward
of RMSNorm and of embeddings, and HCCL's reductions, sum in no fixed order until they are told to.

Retire it when Megatron lets a backend say what determinism takes.
"""

import os
from typing import Any

from npu_adapter.errors import SettingsError
from npu_adapter.mcore.options.declarations import Accepts, CheckArguments, CheckConfig
from npu_adapter.patching import Patch

PATCH = Patch(
    "determinism",
    "Makes --deterministic-mode fix the order of sums in the NPU's kernels and in HCCL.",
    options=[
        # The NPU's attention is the same kernel with or without the flag, and can be deterministic.
        Accepts("use_flash_attn", checker="arguments"),
        CheckArguments(f"{__name__}:before_megatrons_check", first=True),
        CheckConfig(f"{__name__}:turn_on_if_asked"),
    ],
)


def before_megatrons_check(args: Any) -> None:
    if getattr(args, "deterministic_mode", False):
        os.environ.setdefault("NCCL_ALGO", "Ring")  # Only Megatron's check reads it.
        turn_on_if_asked(args)


def turn_on_if_asked(config: Any) -> None:
    import torch

    if not config.deterministic_mode:
        return
    chosen = os.environ.setdefault("HCCL_DETERMINISTIC", "true")
    if chosen.lower() not in ("true", "strict"):
        raise SettingsError(
            f"Deterministic mode needs HCCL's sums in a fixed order, but HCCL_DETERMINISTIC is "
            f"{chosen!r}. Unset it, or set it to true."
        )
    # torch_npu hands this on to CANN, and to an HCCL that has read its variables already.
    if not torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True)
