"""When a Hugging Face checkpoint lacks a tensor, Megatron-Bridge logs a line and goes on, with
uninitialised memory in the parameter. The load raises instead, unless the model was initialised.

Retire it when Megatron-Bridge checks that a load has filled every parameter.
"""

from npu_adapter.patching import Fix, Framework, Patch, Target, around

_BRIDGE = "megatron.bridge.models.conversion.model_bridge:MegatronModelBridge"

PATCH = Patch(
    "megatron_bridge_loading",
    "Stops a job whose parameters Megatron-Bridge has left unfilled.",
    [
        Target(
            f"{_BRIDGE}.load_weights_hf_to_megatron"
            "(self, hf_pretrained, megatron_model, allowed_mismatched_params)",
            around(f"{__name__}.logic:load_every_parameter"),
        ),
    ],
    framework=Framework("megatron.bridge", "megatron-bridge", oldest="0.5", newest="0.5"),
    fix=Fix([], None),
)
