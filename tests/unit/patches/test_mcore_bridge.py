"""mcore-bridge's LoRA and rotary embedding, in a miniature. tests/frameworks runs the real one.

Compared with plain torch.
"""

import importlib
import sys
import types

import pytest
import torch

from tests.support import miniature, miniature_fla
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
    "mcore_bridge/model/modules/transformer_layer.py": """
        import contextlib
        from unittest import mock
        from megatron.core.models.common.embeddings import rope_utils
        class TransformerLayer:
            @contextlib.contextmanager
            def _patch_apply_rotary_pos_emb(self):
                with mock.patch.object(rope_utils, "_apply_rotary_pos_emb_bshd", None):
                    yield
    """,
    "mcore_bridge/model/modules/gated_delta_net.py": """
        try:
            from fla.modules.convolution import causal_conv1d
            from fla.modules.l2norm import l2norm
            from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        except ImportError:
            causal_conv1d = l2norm = chunk_gated_delta_rule = None
        class GatedDeltaNet:
            def forward(self, hidden_states):
                return vars(self.config)
    """,
    "mcore_bridge/model/mm_gpts/qwen3_5.py": """
        class Qwen3_5MoeGatedDeltaNet:
            def forward(self, hidden_states, **kwargs):
                return hidden_states.cumsum(0), None
    """,
    "mcore_bridge/utils/safetensors.py": """
        class SafetensorLazyLoader:
            def get_state_dict(self):
                return dict(self.tensors)
    """,
    "mcore_bridge/tuners/lora.py": """
        def is_torch_npu_available():
            return True
        def _use_legacy_npu_local_linear():
            return True
        RowParallelLinear = object
        class LoraParallelLinear:
            def update_layer(self, adapter_name, *, r):
                self.adapter = RowParallelLinear.__name__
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

    miniature.install_for("mcore_bridge", folder, BRIDGE)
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
        "fake": "transformer_engine" in sys.modules or "fla" in sys.modules,
    }


def test_only_the_forward_pass_takes_transformer_engines_branch(tmp_path):
    forward = (False, 1, (2,), {"three": 3})
    expected = {"forward": forward, "elsewhere": True, "legacy": False, "fake": False}
    assert on_npu(start, tmp_path, init=False) == [expected]


def adapter_classes(folder):
    start(folder)
    from mcore_bridge.tuners.lora import LoraParallelLinear
    from megatron.core.extensions.transformer_engine import TERowParallelLinear

    names = []
    for layer in (object.__new__(TERowParallelLinear), torch.nn.Identity()):
        lora = LoraParallelLinear()
        lora.base_layer = layer
        lora.update_layer("default", r=8)
        names.append(lora.adapter)
    return names


def test_only_our_row_parallel_linear_gets_ours_as_its_adapter(tmp_path):
    assert on_npu(adapter_classes, tmp_path, init=False) == [["TERowParallelLinear", "object"]]


def test_off_it_needs_transformer_engine(tmp_path):
    assert "transformer_engine" in on_npu(start, tmp_path, False, init=False)[0]


def gated_delta_net_configs(folder):
    start(folder)
    from mcore_bridge.model.modules.gated_delta_net import GatedDeltaNet

    layer = GatedDeltaNet()
    layer.config = types.SimpleNamespace(sequence_parallel=True, deterministic_mode=True)
    return set(layer.forward(None).values()), set(vars(layer.config).values())


def test_only_the_gated_delta_net_itself_sees_no_sequence_parallelism(tmp_path):
    assert on_npu(gated_delta_net_configs, tmp_path, init=False) == [({False}, {True})]


def rotations(folder):
    start(folder)
    from mcore_bridge.model.modules.transformer_layer import TransformerLayer
    from megatron.core.models.common.embeddings import rope_utils

    layer, results = TransformerLayer(), []
    before = rope_utils._apply_rotary_pos_emb_bshd
    freqs = torch.randn(6, 1, 1, 4, device="npu").repeat(1, 1, 1, 2)
    for latent in (False, True):
        layer.config = types.SimpleNamespace(attention_scaling=1.2, multi_latent_attention=latent)
        t = torch.randn(6, 2, 3, 8, device="npu", requires_grad=True)
        with layer._patch_apply_rotary_pos_emb():
            found = rope_utils._apply_rotary_pos_emb_bshd(t, freqs, mscale=7.0)
        a, b = (t[..., ::2], t[..., 1::2]) if latent else t.chunk(2, -1)
        plain = 1.2 * (torch.cat([a, b], -1) * freqs.cos() + torch.cat([-b, a], -1) * freqs.sin())
        results += [[y.detach(), *torch.autograd.grad(y.pow(3).sum(), t)] for y in (found, plain)]
    assert rope_utils._apply_rotary_pos_emb_bshd is before
    return results[::2], results[1::2]


def test_its_rotation_takes_the_scale_and_the_layout_from_the_config(tmp_path):
    ((found, expected),) = on_npu(rotations, tmp_path)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def kernels_beside_fla(folder):
    miniature_fla.write(folder)
    start(folder)
    from mcore_bridge.model.modules import gated_delta_net as net

    kernels = net.causal_conv1d, net.l2norm, net.chunk_gated_delta_rule
    return {kernel.__module__.rpartition(".")[0] for kernel in kernels}, "fla" in sys.modules


def test_the_delta_net_has_our_kernels_also_where_fla_is_installed(tmp_path):
    """fla-core 0.6 has moved two of the three, which would leave the bridge with none."""
    assert on_npu(kernels_beside_fla, tmp_path, init=False) == [({"npu_adapter.ops.ssm"}, False)]


def running_sums_of_a_pack(folder):
    miniature_fla.write(folder)
    start(folder)
    from mcore_bridge.model.mm_gpts.qwen3_5 import Qwen3_5MoeGatedDeltaNet
    from megatron.core.packed_seq_params import PackedSeqParams

    layer = Qwen3_5MoeGatedDeltaNet()
    layer.config = types.SimpleNamespace(sequence_parallel=False)
    pack = PackedSeqParams("thd", torch.tensor([0, 3, 5], device="npu"))
    return layer.forward(torch.ones(6, device="npu"), packed_seq_params=pack)[0].tolist()


def test_transformers_delta_net_starts_anew_at_each_document(tmp_path):
    assert on_npu(running_sums_of_a_pack, tmp_path, init=False) == [[1, 2, 3, 1, 2, 1]]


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


def read_fp8_weights(folder):
    miniature.install_for("mcore_bridge", folder, BRIDGE)
    loader = importlib.import_module("mcore_bridge.utils.safetensors").SafetensorLazyLoader()

    class Lazy:
        def __init__(self, loader):
            self.load = loader

    weight = torch.full((2, 130, 3), 1.5).to(torch.float8_e4m3fn)
    tensors = {"up": weight, "up_scale_inv": torch.arange(4.0).view(2, 2, 1), "norm": weight}
    tensors |= {"odd": weight, "odd_scale_inv": torch.ones(2, 5, 1)}
    loader.hf_model_dir = folder
    loader.tensors = {name: Lazy(tensor.clone) for name, tensor in tensors.items()}
    state = loader.get_state_dict()
    return list(state), state["up"].load(), error_of(state["odd"].load)


def test_fp8_weights_are_read_as_their_values_and_scales_that_do_not_fit_are_refused(tmp_path):
    ((names, values, error),) = on_npu(read_fp8_weights, tmp_path, init=False)
    assert names == ["up", "norm", "odd"] and "weight_block_size" in error
    assert values[:, 127:129, 0].tolist() == [[0, 1.5], [3, 4.5]]
