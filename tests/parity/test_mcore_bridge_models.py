"""mcore-bridge's models, in a miniature. tests/frameworks runs the real ones.

Reference: ERNIE's routing in plain torch, and the names in Nemotron-H's checkpoints.
"""

from types import SimpleNamespace

import pytest
import torch

from tests.support import miniature
from tests.support.errors import error_of
from tests.support.gpt import start_megatron
from tests.support.ranks import on_npu

pytestmark = pytest.mark.megatron(since="0.16", until="0.19")

BRIDGE = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/model/modules/topk_router.py": """
        from megatron.core.transformer.moe import router
        class TopKRouter(router.TopKRouter):
            def __init__(self, config, *args):
                super().__init__(config, *args)
            def routing(self, logits):
                return super().routing(logits)
    """,
    "mcore_bridge/bridge/gpt_bridge.py": """
        class GPTBridge:
            def _set_router(self, mg_mlp, hf_state_dict, to_mcore, **kwargs): ...
    """,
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
    "mcore_bridge/config/parser.py": "def _convert_config(config): return {}",
    "mcore_bridge/model/gpt_model.py": """
        class GPTModel:
            def _postprocess(self, hidden_states, input_ids, position_ids, labels): ...
    """,
    "mcore_bridge/model/mm_gpts/qwen3_vl.py": """
        class Qwen3VL_Vit:
            def _get_inputs_embeds(self, inputs_embeds): ...
    """,
}


def models(folder):
    miniature.install_for("mcore_bridge_models", folder, BRIDGE)
    start_megatron()
    from mcore_bridge.model.gpts.nemotron_h import NemotronHBridge
    from mcore_bridge.model.modules.topk_router import TopKRouter
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe.moe_utils import get_default_pg_collection

    config = TransformerConfig(
        num_layers=1, hidden_size=8, num_attention_heads=1, num_moe_experts=6
    )
    config.llm_model_type = "ernie4_5_moe"
    router = TopKRouter(config, get_default_pg_collection())
    bias = router.expert_bias.copy_(torch.randn(6) * 0.3)
    logits = torch.randn(16, 1, 6).npu().requires_grad_()
    scores = logits[:, 0].softmax(-1)
    chosen = scores * torch.zeros_like(scores).scatter(1, (scores + bias).topk(2).indices, 1.0)
    pair = [
        [probs.detach(), *torch.autograd.grad(probs.square().sum(), logits)]
        for probs in (router.routing(logits)[0], chosen / chosen.sum(-1, keepdim=True))
    ]
    return pair, [NemotronHBridge()._set_layer_mlp(None, {}, layer, False) for layer in (0, 1)]


def test_ernie_routes_with_its_bias_and_nemotrons_dense_layer_is_converted(tmp_path):
    (((found, expected), exported),) = on_npu(models, tmp_path)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
    dense = {"mixer.up_proj.weight": "mlp", "norm.weight": "mlp.linear_fc1.layer_norm_weight"}
    assert exported == [{}, dense]


def settings(folder):
    miniature.install_for("mcore_bridge_models", folder, BRIDGE)
    from mcore_bridge.config.parser import _convert_config

    usual, unnormalized = (
        SimpleNamespace(model_type="deepseek_v3", num_experts_per_tok=2, norm_topk_prob=flag)
        for flag in (True, False)
    )
    return _convert_config(usual), error_of(_convert_config, unnormalized)


def test_deepseek_routes_by_a_sigmoid_which_must_be_normalised(tmp_path):
    ((found, error),) = on_npu(settings, tmp_path, init=False)
    assert found == {"moe_router_score_function": "sigmoid"} and "norm_topk_prob=false" in error
