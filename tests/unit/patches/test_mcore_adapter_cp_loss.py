"""The loss of ROLL's trainer, in a miniature."""

import pytest
import torch

from npu_adapter.patches.fixes.mcore_adapter_cp_loss import counting_tokens_once
from tests.unit.patches.test_mcore_adapter import trainer


@pytest.mark.parametrize("per_token", [False, True])
def test_two_ranks_weigh_a_token_as_one_rank_does(per_token):
    masks, weight = torch.tensor([[1.0, 0], [1, 1]]), torch.ones((), requires_grad=True)

    def original(_, mask, losses):
        return (losses * mask).sum(), masks.sum().int(), {}

    own = trainer(calculate_per_token_loss=per_token)
    results = [counting_tokens_once(original, own, mask, weight) for mask in masks]
    losses, counts, _ = zip(*results, strict=True)
    # Megatron divides by the tokens of all ranks, or by each rank's and then by their number.
    (sum(losses) / (sum(counts) if per_token else counts[0] * 2)).backward()
    assert weight.grad == pytest.approx(1)
