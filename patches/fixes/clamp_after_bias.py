"""The fused quick GEGLU clamps its input and then adds the bias. The unfused code, and gpt-oss
itself, clamp their sum. Experts that are not grouped pass it a bias.

Retire it when the fused function adds the bias first.
"""

from __future__ import annotations

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around


def with_the_bias_added(
    original: Original, input: Any, bias: Any, *args: Any, **kwargs: Any
) -> Any:
    return original(
        input if bias is None else (input + bias).to(input.dtype), None, *args, **kwargs
    )


PATCH = Patch(
    "clamp_after_bias",
    "Adds an expert's bias before the fused quick GEGLU clamps its input.",
    [
        Target(
            "megatron.core.fusions.fused_bias_geglu:"
            "weighted_bias_quick_geglu_impl(input, bias, ...)",
            around(f"{__name__}:with_the_bias_added"),
        )
    ],
    since="0.15",
    shared=True,
    after=["swiglu"],
    fix=Fix(
        [], "With `bias_activation_fusion`, sequential experts clamp before they add their bias."
    ),
)
