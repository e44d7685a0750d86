"""mcore-bridge's LoRA, in a miniature. tests/frameworks runs the real one.

Reference: plain torch, one expert at a time.
"""

import importlib
import sys

import pytest
import torch

from tests.support import miniature
from tests.support.errors import error_of
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.16")

BRIDGE = {
    "mcore_bridge/__init__.py": """
        import transformer_engine
        from . import patcher
        patcher._patch_transformer_engine()
    """,
    "mcore_bridge/patcher.py": """
        def _patch_transformer_engine():
            from transformer_engine.pytorch.attention import apply_rotary_pos_emb
    """,
    "mcore_bridge/config/model_config.py": """
        class ModelConfig:
            def _augment_mindspeed_defaults(self):
                import mindspeed
            def _check_npu(self):
                raise Warning("too many experts")
    """,
    "mcore_bridge/tuners/lora.py": """
        def is_torch_npu_available():
            return True
        def _use_legacy_npu_local_linear():
            return True
        class LoraParallelLinear:
            def forward(self, x, *args, **kwargs):
                return is_torch_npu_available(), x, args, kwargs
    """,
    "mcore_bridge/tuners/npu_lora.py": """
        import torch
        class NpuGroupedLoraLinear(torch.nn.Module):
            use_bias = False
            def __init__(self, num_gemms, is_expert):
                super().__init__()
                self.num_gemms, self.is_expert = num_gemms, is_expert
                for i in range(num_gemms):
                    weight = torch.nn.Parameter(torch.randn(8, 16, device="cuda"))
                    self.register_parameter(f"weight{i}", weight)
            def forward(self, x, m_splits):
                raise NotImplementedError
    """,
}


def start(folder, on=True):
    import npu_adapter

    miniature.install(folder, "mcore-bridge", "1.6.5", BRIDGE)
    if not on:
        npu_adapter.undo("mcore_bridge")
    if error := error_of(importlib.import_module, "mcore_bridge"):
        return error
    from mcore_bridge.config.model_config import ModelConfig
    from mcore_bridge.tuners import lora

    ModelConfig()._augment_mindspeed_defaults()
    ModelConfig()._check_npu()
    return {
        "forward": lora.LoraParallelLinear().forward(1, 2, three=3),
        "elsewhere": lora.is_torch_npu_available(),
        "legacy": lora._use_legacy_npu_local_linear(),
        "fake": "transformer_engine" in sys.modules,
    }


def test_only_the_forward_pass_takes_transformer_engines_branch(tmp_path):
    forward = (False, 1, (2,), {"three": 3})
    expected = {"forward": forward, "elsewhere": True, "legacy": False, "fake": False}
    assert on_npu(start, tmp_path, init=False) == [expected]


def test_off_it_needs_transformer_engine(tmp_path):
    assert "transformer_engine" in on_npu(start, tmp_path, False, init=False)[0]


def expert_adapters(folder, cases):
    start(folder)
    from mcore_bridge.tuners.npu_lora import NpuGroupedLoraLinear

    results = []
    for counts in cases:
        adapter = NpuGroupedLoraLinear(len(counts), is_expert=True)
        x = torch.randn(sum(counts), 16, device="npu", requires_grad=True)
        weights = list(adapter.parameters())
        assert all(weight.tensor_model_parallel for weight in weights)
        plain = torch.cat([rows @ w.mT for rows, w in zip(x.split(counts), weights, strict=True)])
        for y in (adapter(x, counts)[0], plain):
            results.append([y.detach(), *torch.autograd.grad(y.square().sum(), [x, *weights])])
    return results[::2], results[1::2]


def test_expert_adapters_with_idle_experts_no_tokens_or_many_experts(tmp_path):
    cases = [[3, 0, 5], [0, 0], [1, 0] * 65]
    ((found, expected),) = on_npu(expert_adapters, tmp_path, cases)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-3)
