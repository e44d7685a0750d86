"""The fused activations, and shared experts that overlap, ignore the clamp and the offset."""

from npu_adapter.mcore.options.conditions import before
from npu_adapter.mcore.options.declarations import Condition, SpeedOnly
from npu_adapter.patching import Fix, Patch

_CLAMPED = Condition(
    "with a clamped or shifted activation",
    lambda s: (
        getattr(s, "activation_func_clamp_value", None) is not None
        or getattr(s, "glu_linear_offset", 0)
    ),
)
_NOT_QUICK_GELU = Condition(
    "other than quick GEGLU",
    lambda s: getattr(getattr(s, "activation_func", None), "__name__", None) != "quick_gelu",
)


PATCH = Patch(
    "activation_clamp",
    "Disables the fast paths that ignore an activation's clamp or offset.",
    options=[
        SpeedOnly(
            "bias_activation_fusion",
            "the activation runs step by step",
            only_if=_CLAMPED & _NOT_QUICK_GELU & before("0.20"),
        ),
        SpeedOnly(
            "moe_shared_expert_overlap",
            "the shared experts run before the others",
            only_if=_CLAMPED & before("0.20"),
        ),
    ],
    fix=Fix(
        ["#5940"],
        "Fused activations and overlapped shared experts are not clamped or shifted.",
        until="0.19",
    ),
)
