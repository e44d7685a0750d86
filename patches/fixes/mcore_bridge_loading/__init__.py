"""mcore-bridge builds a model without initialising it, and does not check that a load fills it. A
reward model's new head, or a layer that the converter skips, starts from uninitialised memory. A
bias of the checkpoint that the model lacks is dropped. The head is initialised; the others raise.

Retire it when mcore-bridge compares what it has loaded with the model and the checkpoint.
"""

from npu_adapter.patching import Fix, Framework, Patch, Target, around

_BRIDGE = "mcore_bridge.bridge.gpt_bridge:GPTBridge"

PATCH = Patch(
    "mcore_bridge_loading",
    "Initialises a new head, and stops a job whose weights mcore-bridge has loaded only in part.",
    [
        Target(
            f"{_BRIDGE}.load_weights"
            "(self, mg_models, hf_model_dir, peft_format, adapter_name, ...)",
            around(f"{__name__}.logic:load_every_parameter"),
        ),
        Target(
            f"{_BRIDGE}._set_layer_state"
            "(self, mg_layer, hf_state_dict, hf_prefix, layer_idx, to_mcore)",
            around(f"{__name__}.logic:read_every_bias"),
        ),
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], "A new head starts from uninitialised memory."),
)
