"""Qwen3-VL's deepstack features, in a miniature. tests/frameworks runs the real one."""

from types import SimpleNamespace

import torch

from tests.support import miniature
from tests.support.ranks import on_npu

BRIDGE = {
    "mcore_bridge/__init__.py": "",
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
