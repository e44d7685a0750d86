"""Megatron's call to upcycle several model chunks has its arguments in an older order."""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_UPCYCLING = "megatron.core.transformer.moe.upcycling_utils"

PATCH = Patch(
    "moe_upcycling",
    "Upcycles a dense model that has virtual pipeline stages.",
    [
        Target(
            f"{_UPCYCLING}:upcycle_state_dict(moe_model, dense_model)",
            around(f"{__name__}:upcycle_each_chunk"),
            since="0.13",
            until="0.19",
        )
    ],
    fix=Fix(["#5442"], None),
)


def upcycle_each_chunk(original: Original, moe_model: Any, dense_model: Any) -> Any:
    if len(moe_model) == 1:
        return original(moe_model, dense_model)
    pairs = enumerate(zip(moe_model, dense_model, strict=True))
    return {f"model{i}": original([moe], [dense])["model"] for i, (moe, dense) in pairs}
