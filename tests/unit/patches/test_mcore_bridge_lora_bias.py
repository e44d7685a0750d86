"""The keys of mcore-bridge's adapters, in a miniature. tests/frameworks runs the real one."""

from types import SimpleNamespace

from tests.support import miniature
from tests.support.ranks import on_npu

BRIDGE = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/bridge/gpt_bridge.py": """
        class GPTBridge:
            _peft_format = True
            def _set_state_dict(self, mg_module, mg_key, asked):
                asked.append(mg_key)
    """,
    "mcore_bridge/tuners/lora.py": "class LoraParallelLinear: ...",
}


def keys(folder):
    miniature.install_for("mcore_bridge_lora_bias", folder, BRIDGE)
    from mcore_bridge.bridge.gpt_bridge import GPTBridge
    from mcore_bridge.tuners.lora import LoraParallelLinear

    attention, asked = SimpleNamespace(proj=LoraParallelLinear()), []
    for module, key in [(attention, "proj.weight"), (attention, "proj.bias"), (None, "proj.bias")]:
        GPTBridge()._set_state_dict(module, key, asked)
    return asked


def test_a_bias_has_no_adapter(tmp_path):
    (asked,) = on_npu(keys, tmp_path, init=False)
    assert asked == ["proj.weight", "proj.base_layer.bias", "proj.bias"]
