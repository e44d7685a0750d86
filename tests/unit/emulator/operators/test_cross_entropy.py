"""The emulator's loss from a row's largest logit and sum keeps the card's limits."""

import pytest
import torch

from tests.unit.emulator.operators.limits import assert_each_raises, ones


@pytest.mark.emulated
def test_it_is_torchs_loss_and_softmax_and_input_outside_the_limits_raises():
    kernel = torch.ops.npu.npu_fused_cross_entropy_loss_with_max_sum
    logits = torch.randn(4, 9).bfloat16()
    shifted = logits.float() - logits.amax(1, keepdim=True)
    by_row = [x.npu() for x in (logits.amax(1).float(), shifted.exp().sum(1), shifted[:, 0])]
    found = kernel(*by_row, vocab_parallel_logits=logits.npu())
    wanted = -logits.float().log_softmax(1)[:, 0], logits.float().softmax(1)
    torch.testing.assert_close([x.cpu() for x in found], wanted)
    assert kernel(*by_row)[1] is None
    calls = {
        "float32": lambda: kernel(*(x.half() for x in by_row)),
        "of one length": lambda: kernel(*by_row[:2], ones(3)),
        "label_smoothing": lambda: kernel(*by_row, label_smoothing=0.1),
        "no weight": lambda: kernel(*by_row, weight=ones(9, 2)),
        "a row for each": lambda: kernel(*by_row, vocab_parallel_logits=ones(5, 9)),
    }
    assert_each_raises(calls)
