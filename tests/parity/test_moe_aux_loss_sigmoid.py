"""Reference: stock Megatron on the same logits in fp32."""

import pytest
import torch

from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference


def best_and_scores(dtype):
    from megatron.core.transformer.moe import moe_utils

    logits = torch.tensor([[7.0, 8.0, 9.0, 10.0]], dtype=dtype, device=device())
    return moe_utils.compute_routing_scores_for_aux_loss(logits, 1, "sigmoid")


@pytest.mark.megatron(since="0.14")
def test_large_scores_do_not_tie():
    (found,) = on_npu(best_and_scores, torch.bfloat16, init=False)
    assert found[0].tolist() == [[False] * 3 + [True]]
    torch.testing.assert_close(found, on_reference(best_and_scores, torch.float32, init=False)[0])
