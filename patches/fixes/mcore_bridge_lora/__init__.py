"""mcore-bridge cannot save or load the LoRA of a layer that has a bias, as gpt-oss's have. And it
undoes a merge by subtracting, so each merged save and each rollout rounds the base weights.

Retire it when mcore-bridge skips those biases, and restores the weights exactly.
"""

from npu_adapter.patching.patch import Framework, Patch, Target
from npu_adapter.patching.wrap import around

_LORA = "mcore_bridge.tuners.lora:LoraParallelLinear"

PATCH = Patch(
    "mcore_bridge_lora",
    "Saves mcore-bridge's LoRA of layers with biases, and keeps base weights exact over a merge.",
    [
        Target(
            "mcore_bridge.bridge.gpt_bridge:GPTBridge._set_state_dict",
            around(f"{__name__}.logic:only_weights_have_adapters"),
            parameters=["self", "mg_module", "mg_key", ...],
        ),
        Target(
            f"{_LORA}.merge",
            around(f"{__name__}.logic:merge_keeping_a_copy"),
            parameters=["self", ...],
        ),
        Target(
            f"{_LORA}.unmerge",
            around(f"{__name__}.logic:unmerge_from_the_copy"),
            parameters=["self"],
        ),
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
)
