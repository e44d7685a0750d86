"""Modules in which some CUDA spellings must stay, because they ask for NVIDIA's hardware."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from npu_adapter.translation.rewrite import Rule

_VENDOR_PROBE: tuple[Rule, ...] = ("namespace", "is_cuda", "strings")

_LEFT: dict[str, tuple[Rule, ...]] = {
    # Would take the NPU for an NVIDIA card, and initialise it during import.
    "megatron.core.ssm.ops.gdp.common": _VENDOR_PROBE,
    # is_cuda chooses a Triton kernel.
    "megatron.core.fusions.fused_bias_swiglu": ("is_cuda",),
}


def rules_left_in(module: str) -> tuple[Rule, ...]:
    return _LEFT.get(module, ())
