"""Qwen3-VL's deepstack features, in a miniature. tests/frameworks runs the real one."""

from types import SimpleNamespace

import torch

from tests.support import miniature
from tests.support.ranks import on_npu

BRIDGE = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/config/parser.py": "def _get_tie_word_embeddings(config_dict): return True",
    "mcore_bridge/bridge/gpt_bridge.py": """
        class GPTBridge:
            def _get_need_transpose(self): return True
            def _set_mlp_state(self, mg_mlp, hf_state_dict, hf_prefix, layer_idx, to_mcore):
                return self._get_need_transpose()
    """,
    "mcore_bridge/model/mm_gpts/qwen3_vl.py": """
        class Qwen3VL_Vit:
            def _get_inputs_embeds(self, inputs_embeds):
                return {"deepstack_visual_embeds": inputs_embeds * 3}
    """,
}


def gradients(folder):
    miniature.install_for("mcore_bridge_qwen3_vl", folder, BRIDGE)
    from mcore_bridge.model.mm_gpts.qwen3_vl import Qwen3VL_Vit

    vit, x, found = Qwen3VL_Vit(), torch.ones((), requires_grad=True), []
    for is_split in (False, True):
        vit.config = SimpleNamespace(tensor_model_parallel_size=4, sequence_parallel=is_split)
        found += torch.autograd.grad(vit._get_inputs_embeds(x)["deepstack_visual_embeds"], x)
    return [float(gradient) for gradient in found]


def test_an_average_over_the_ranks_gives_the_sum_under_sequence_parallelism(tmp_path):
    assert on_npu(gradients, tmp_path, init=False) == [[3, 12]]


def readings(folder):
    miniature.install_for("mcore_bridge_qwen3_vl", folder, BRIDGE)
    from mcore_bridge.bridge.gpt_bridge import GPTBridge
    from mcore_bridge.config.parser import _get_tie_word_embeddings

    bridge, transposed = GPTBridge(), []
    bridge.model_type, bridge.config = "qwen3_vl_moe", SimpleNamespace(hidden_size=4)
    for shape in (2, 3, 4), (2, 4, 3):
        stored = {"experts.down_proj": SimpleNamespace(load_slice=torch.zeros(shape).__getitem__)}
        transposed.append(bridge._set_mlp_state(None, stored, "experts.", 0, True))
    config = {"model_type": "qwen3_vl_moe", "tie_word_embeddings": False}
    return transposed, _get_tie_word_embeddings(config)


def test_the_experts_and_the_head_are_read_as_transformers_reads_them(tmp_path):
    assert on_npu(readings, tmp_path, init=False) == [([True, False], False)]
