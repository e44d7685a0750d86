"""Several chunks get the weights that each gets on its own."""

import pytest
import torch

from tests.support import gpt
from tests.support.moe import EXPERTS
from tests.support.ranks import on_npu


def upcycle_two_chunks():
    from megatron.core import parallel_state
    from megatron.core.transformer.moe.upcycling_utils import upcycle_state_dict

    job = gpt.Job(spec="te", batch=1)
    trainer = gpt.Trainer(job)
    trainer.run(1)
    dense = trainer.gpt
    parallel_state.destroy_model_parallel()
    moe = gpt.Trainer(job.but(config={**EXPERTS, "moe_ffn_hidden_size": 64})).gpt
    states = [*upcycle_state_dict([moe] * 2, [dense] * 2).values()]
    states.append(upcycle_state_dict([moe], [dense])["model"])
    return [{k: v for k, v in state.items() if k.endswith("weight")} for state in states]


@pytest.mark.megatron(since="0.13")
@pytest.mark.feature("Upcycling with virtual stages")
def test_every_chunk_is_upcycled():
    *chunks, alone = on_npu(upcycle_two_chunks)[0]
    torch.testing.assert_close(chunks, [alone] * 2)
