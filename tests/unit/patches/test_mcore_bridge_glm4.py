"""GLM-4's export, in a miniature. tests/frameworks runs the real one."""

import torch

from tests.support import miniature
from tests.support.ranks import on_npu

BRIDGE = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/bridge/gpt_bridge.py": """
        class GPTBridge:
            def _set_layer_mlp(self, mg_layer, hf_state_dict, layer_idx, to_mcore):
                self._peft_target_modules = {"gate_proj", "up_proj", "down_proj"}
                return dict(mg_layer)
    """,
}
PARTS = ("weight", "lora_A.weight", "lora_B.weight")


def exports(folder):
    miniature.install_for("mcore_bridge_glm4", folder, BRIDGE)
    from mcore_bridge.bridge.gpt_bridge import GPTBridge

    layer = {f"mlp.gate_proj.{part}": torch.zeros(1) for part in PARTS}
    layer |= {f"mlp.up_proj.{part}": torch.ones(1) for part in PARTS}
    bridge, found = GPTBridge(), []
    for bridge.model_type in ("glm4", "qwen3"):
        weights = bridge._set_layer_mlp(layer, {}, 0, False)
        found.append(({k: v.tolist() for k, v in weights.items()}, bridge._peft_target_modules))
    return found


def test_only_glm4s_halves_are_joined(tmp_path):
    (((joined, targets), (apart, _)),) = on_npu(exports, tmp_path, init=False)
    assert [joined.pop(f"mlp.gate_up_proj.{part}") for part in PARTS] == [[0, 1], [0], [0, 1]]
    assert not joined and targets == {"gate_up_proj", "down_proj"}
    assert len(apart) == 6
