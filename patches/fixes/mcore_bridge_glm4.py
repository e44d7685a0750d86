"""GLM-4's MLP has one `gate_up_proj`, but mcore-bridge exports a `gate_proj` and an `up_proj`.
transformers passes over those with a warning, and starts each MLP from random weights.
"""

from typing import Any

from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around

PATCH = Patch(
    "mcore_bridge_glm4",
    "Exports GLM-4's MLPs under the names that transformers reads.",
    [
        Target(
            "mcore_bridge.bridge.gpt_bridge:GPTBridge._set_layer_mlp"
            "(self, mg_layer, hf_state_dict, layer_idx, to_mcore, ...)",
            around(f"{__name__}:with_gate_and_up_joined"),
        ),
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], "An exported GLM-4 loads with random MLPs."),
)


def with_gate_and_up_joined(
    original: Original,
    bridge: Any,
    mg_layer: Any,
    hf_state_dict: dict[str, Any],
    layer_idx: int,
    to_mcore: bool,
    *args: Any,
    **kwargs: Any,
) -> dict[str, Any]:
    import torch

    result = original(bridge, mg_layer, hf_state_dict, layer_idx, to_mcore, *args, **kwargs)
    if to_mcore or bridge.model_type not in ("glm4", "glm4v"):
        return result
    for key in [key for key in result if ".gate_proj." in key]:
        gate, up = result.pop(key), result.pop(key.replace(".gate_proj.", ".up_proj."))
        # The two halves of an adapter share their first factor.
        joined = gate if ".lora_A." in key else torch.cat([gate, up])
        result[key.replace(".gate_proj.", ".gate_up_proj.")] = joined
    if "gate_proj" in bridge._peft_target_modules:
        bridge._peft_target_modules -= {"gate_proj", "up_proj"}
        bridge._peft_target_modules.add("gate_up_proj")
    return result
