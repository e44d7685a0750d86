"""mcore-bridge's merge and its adapters' keys, in a miniature. tests/frameworks runs the real one.

Compared with the weights from before the merge.
"""

import pytest
import torch

from tests.support import miniature
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.16")

BRIDGE = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/bridge/gpt_bridge.py": """
        class GPTBridge:
            _peft_format = True
            def _set_state_dict(self, mg_module, mg_key, asked):
                asked.append(mg_key)
    """,
    "mcore_bridge/tuners/lora.py": """
        class LoraParallelLinear:
            merged = False
            def get_base_layer(self):
                return self.base_layer
            def merge(self):
                self.merged = self.base_layer.weight.data.add_(3) is not None
            def unmerge(self):
                self.merged = self.base_layer.weight.data.sub_(3) is None
    """,
}


def merges(folder):
    miniature.install_for("mcore_bridge_lora", folder, BRIDGE)
    from mcore_bridge.bridge.gpt_bridge import GPTBridge
    from mcore_bridge.tuners.lora import LoraParallelLinear

    attention, asked = torch.nn.Module(), []
    attention.proj = lora = LoraParallelLinear()
    lora.base_layer = torch.nn.Linear(8, 8, device="npu", dtype=torch.bfloat16)
    weights = [lora.base_layer.weight.detach().cpu()]
    for step in (lora.merge, lora.unmerge) * 2:
        step()
        weights.append(lora.base_layer.weight.detach().cpu())
    for module, key in [(attention, "proj.weight"), (attention, "proj.bias"), (None, "proj.bias")]:
        GPTBridge()._set_state_dict(module, key, asked)
    return weights, asked


def test_a_merge_leaves_no_trace_and_a_bias_has_no_adapter(tmp_path):
    (((before, *weights), asked),) = on_npu(merges, tmp_path, init=False)
    assert not torch.equal(before + 3 - 3, before)
    torch.testing.assert_close(weights, [before + 3, before] * 2, rtol=0, atol=0)
    assert asked == ["proj.weight", "proj.base_layer.bias", "proj.bias"]
