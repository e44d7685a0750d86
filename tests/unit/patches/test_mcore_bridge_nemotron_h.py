"""Nemotron-H's converter, in a miniature. tests/frameworks runs the real one."""

from tests.support import miniature
from tests.support.ranks import on_npu

BRIDGE = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/model/gpts/nemotron_h.py": """
        class NemotronHBridge:
            hf_mlp_prefix, hf_input_layernorm_key, _peft_format = "mixer", "norm.weight", False
            def _get_layer_type(self, layer_idx):
                return ["mamba", "mlp"][layer_idx]
            def _set_layer_mlp(self, mg_layer, hf_state_dict, layer_idx, to_mcore, is_mtp=False):
                return hf_state_dict
            def _set_mlp_state(self, mg_mlp, hf_state_dict, hf_prefix, layer_idx, *more):
                return {hf_prefix + "up_proj.weight": "mlp"}
            def _set_state_dict(self, mg_module, mg_key, hf_state_dict, hf_key, to_mcore):
                hf_state_dict[hf_key] = mg_key
    """,
}


def exported(folder):
    miniature.install_for("mcore_bridge_nemotron_h", folder, BRIDGE)
    from mcore_bridge.model.gpts.nemotron_h import NemotronHBridge

    return [NemotronHBridge()._set_layer_mlp(None, {}, layer, False) for layer in (0, 1)]


def test_a_dense_layer_is_converted(tmp_path):
    dense = {"mixer.up_proj.weight": "mlp", "norm.weight": "mlp.linear_fc1.layer_norm_weight"}
    assert on_npu(exported, tmp_path, init=False) == [[{}, dense]]
