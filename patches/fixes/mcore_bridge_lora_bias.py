"""mcore-bridge cannot save or load the LoRA of a layer that has a bias, as gpt-oss's have."""

import operator
from typing import Any

from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around

_BRIDGE = "mcore_bridge.bridge.gpt_bridge:GPTBridge"

PATCH = Patch(
    "mcore_bridge_lora_bias",
    "Saves mcore-bridge's LoRA of layers with biases.",
    [
        Target(
            f"{_BRIDGE}._set_state_dict(self, mg_module, mg_key, ...)",
            around(f"{__name__}:only_weights_have_adapters"),
        )
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], None),
)


def only_weights_have_adapters(
    original: Original, bridge: Any, mg_module: Any, mg_key: str, *args: Any, **kwargs: Any
) -> None:
    """Upstream looks for the LoRA factors of an adapted layer's bias. Asked about the layer within,
    it skips the bias, and still joins the other stages' collective."""
    path, _, name = mg_key.rpartition(".")
    if bridge._peft_format and path and name != "weight" and _is_adapted(mg_module, path):
        mg_key = f"{path}.base_layer.{name}"
    original(bridge, mg_module, mg_key, *args, **kwargs)


def _is_adapted(module: Any, path: str) -> bool:
    from mcore_bridge.tuners.lora import LoraParallelLinear

    try:
        return isinstance(operator.attrgetter(path)(module), LoraParallelLinear)
    except AttributeError:  # Another stage holds it.
        return False
