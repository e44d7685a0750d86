"""Llama 4's limit, in a miniature. tests/frameworks runs the real one."""

from types import SimpleNamespace

import torch

from tests.support import miniature
from tests.support.errors import error_of
from tests.support.ranks import on_npu

BRIDGE = {
    "mcore_bridge/__init__.py": "",
    "mcore_bridge/model/mm_gpt_model.py": """
        class MultimodalGPTModel:
            def forward(self, input_ids, position_ids=None, packed_seq_params=None):
                return "ran"
    """,
}


def outcomes(folder):
    miniature.install_for("mcore_bridge_llama4", folder, BRIDGE)
    from mcore_bridge.model.mm_gpt_model import MultimodalGPTModel

    model, pack = MultimodalGPTModel(), SimpleNamespace(max_seqlen_q=8)
    hf_config = SimpleNamespace(text_config=SimpleNamespace(attention_chunk_size=8))
    model.config = SimpleNamespace(
        hf_model_type="llama4", hf_config=hf_config, context_parallel_size=1
    )
    short, long = torch.zeros(1, 8), torch.zeros(1, 9)
    ran = model.forward(short, short), model.forward(long, long, packed_seq_params=pack)
    return ran, error_of(model.forward, long, long)


def test_only_a_document_that_is_longer_than_a_chunk_stops(tmp_path):
    ((ran, error),) = on_npu(outcomes, tmp_path, init=False)
    assert ran == ("ran", "ran") and "--max_length 8" in error
