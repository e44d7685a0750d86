"""Nemotron-H's dense layers are never converted, nor are the adapters of its MLPs and experts."""

from npu_adapter.patching import Fix, Framework, Patch, Target, around

_BRIDGE = "mcore_bridge.model.gpts.nemotron_h:NemotronHBridge"

PATCH = Patch(
    "mcore_bridge_nemotron_h",
    "Converts Nemotron-H's dense layers and MLP adapters.",
    [
        Target(
            f"{_BRIDGE}._set_layer_mlp(self, mg_layer, hf_state_dict, layer_idx, to_mcore, is_mtp)",
            around(f"{__name__}.logic:convert_nemotrons_dense_layer"),
        ),
        Target(
            f"{_BRIDGE}._set_mlp_state(self, mg_mlp, hf_state_dict, hf_prefix, layer_idx, ...)",
            around(f"{__name__}.logic:convert_nemotrons_adapters"),
        ),
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], "Nemotron-H's dense layers and MLP adapters are not converted."),
)
