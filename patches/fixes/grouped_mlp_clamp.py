"""The local spec's grouped experts ignore the activation's clamp and offset."""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

PATCH = Patch(
    "grouped_mlp_clamp",
    "Clamps GroupedMLP's activation.",
    [
        Target(
            "megatron.core.transformer.moe.experts:GroupedMLP.__init__(self, ...)",
            around(f"{__name__}:init_experts"),
        )
    ],
    since="0.15",
    until="0.16",
    shared=True,
    after=["swiglu", "parameter_marks"],
    fix=Fix([], "The local spec's grouped experts ignore clamps and offsets."),
)


def init_experts(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    config = self.config
    limit, offset = config.activation_func_clamp_value, config.glu_linear_offset
    if not config.gated_linear_unit or (limit is None and not offset):
        return

    def weighted_glu(rows: Any, probs: Any) -> Any:
        gate, linear = rows.chunk(2, dim=-1)
        if limit is not None:
            gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
        return (config.activation_func(gate) * (linear + offset) * probs).to(rows.dtype)

    self.activation_func_with_probs = weighted_glu
