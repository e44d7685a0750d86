"""mcore-bridge's merge, in a miniature. tests/frameworks runs the real one."""

import torch

from tests.support import miniature
from tests.support.ranks import on_npu

BRIDGE = {
    "mcore_bridge/__init__.py": "",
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
    miniature.install_for("mcore_bridge_lora_merge", folder, BRIDGE)
    from mcore_bridge.tuners.lora import LoraParallelLinear

    lora = LoraParallelLinear()
    lora.base_layer = torch.nn.Linear(8, 8, device="npu", dtype=torch.bfloat16)
    weights = [lora.base_layer.weight.detach().cpu()]
    for step in (lora.merge, lora.unmerge) * 2:
        step()
        weights.append(lora.base_layer.weight.detach().cpu())
    return weights


def test_a_merge_leaves_no_trace(tmp_path):
    ((before, *weights),) = on_npu(merges, tmp_path, init=False)
    assert not torch.equal(before + 3 - 3, before)
    torch.testing.assert_close(weights, [before + 3, before] * 2, rtol=0, atol=0)
