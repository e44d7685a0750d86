"""Gemma 4's masks, in a miniature. tests/frameworks runs the real one."""

from types import SimpleNamespace

import torch

from tests.support import miniature
from tests.support.errors import error_of
from tests.support.ranks import on_npu

BRIDGE = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/config/parser.py": "def hf_to_mcore_config(hf_config): return {}",
    "mcore_bridge/model/mm_gpts/gemma4.py": """
        class Gemma4TextGPTModel:
            def __init__(self, config):
                self.text_config = config.hf_config.text_config
                self.text_config.use_bidirectional_attention = None
            def _update_attention_mask(self, attention_mask, mm_token_type_ids):
                seen = mm_token_type_ids[:, None] * mm_token_type_ids > 0
                attention_mask.update({kind: m & ~seen for kind, m in attention_mask.items()})
        class Gemma4Vit:
            class model_cls: get_image_features = get_video_features = print
            def get_inputs_embeds(self, inputs_embeds, **kwargs): pass
    """,
}
CAUSAL = torch.ones(4, 4, dtype=torch.bool).triu(1)


def outcomes(folder):
    miniature.install_for("mcore_bridge_gemma4", folder, BRIDGE)
    from mcore_bridge.model.mm_gpts.gemma4 import Gemma4TextGPTModel, Gemma4Vit

    vit, masks = Gemma4Vit(), {"full_attention": CAUSAL, "sliding_attention": CAUSAL}
    text = SimpleNamespace(use_bidirectional_attention="vision", sliding_window=3)
    text.hidden_size_per_layer_input = 0
    vit.hf_config, backend = SimpleNamespace(text_config=text), SimpleNamespace(name="flash")
    vit.config = SimpleNamespace(hf_config=vit.hf_config, attention_backend=backend)
    vit.config.context_parallel_size = 1
    Gemma4TextGPTModel(vit.config)._update_attention_mask(masks, torch.tensor([1, 1, 3, 3]))
    vit.get_inputs_embeds(None)
    return masks, error_of(lambda: vit.get_inputs_embeds(None, pixel_values=CAUSAL))


def test_an_image_sees_itself_in_the_window_or_is_refused(tmp_path):
    ((masks, error),) = on_npu(outcomes, tmp_path, init=False)
    assert torch.equal(masks["full_attention"], CAUSAL)
    seen = [[1, 1, 0, 0], [1, 1, 0, 0], [1, 1, 1, 0], [0, 1, 1, 1]]
    assert (~masks["sliding_attention"]).int().tolist() == seen
    assert "--attention_backend unfused" in error
