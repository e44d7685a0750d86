"""Muon cuts the projection of a gated attention as if it had no gate."""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

PATCH = Patch(
    "muon_output_gate",
    "Lets Muon treat an attention's output gate as a matrix of its own.",
    [
        Target(
            "megatron.core.optimizer.emerging_optimizers:_get_qkv_split_shapes(model_cfg)",
            around(f"{__name__}:qkv_widths"),
            since="0.18",
            until="0.18",
        )
    ],
    fix=Fix(["#4728"], "Muon cuts a gated attention's projection in the wrong places."),
)


def qkv_widths(original: Original, model_cfg: Any) -> list[int]:
    """An output gate, as wide as the queries, lies between them and the key."""
    widths = original(model_cfg)
    return widths[:1] + widths if model_cfg.attention_output_gate else widths
