"""ERNIE's routing against plain torch, in a miniature. tests/frameworks runs the real one."""

import pytest
import torch

from tests.support import miniature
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
}


def routes(folder):
    miniature.install_for("mcore_bridge_ernie", folder, BRIDGE)
    start_megatron()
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
    return [
        [probs.detach(), *torch.autograd.grad(probs.square().sum(), logits)]
        for probs in (router.routing(logits)[0], chosen / chosen.sum(-1, keepdim=True))
    ]


def test_ernie_routes_with_its_bias(tmp_path):
    ((found, expected),) = on_npu(routes, tmp_path)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6)
