"""``npu_fused_cross_entropy_loss_with_max_sum``. It has no backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.chips import A5
from npu_adapter.emulator.operators.definition import FLOATS, define
from npu_adapter.emulator.operators.pages import plugin_page
from npu_adapter.emulator.operators.strides import count_hidden_copies

_NAME = "npu_fused_cross_entropy_loss_with_max_sum"
_PAGE = plugin_page(_NAME)


def _loss(
    highest: Tensor, total: Tensor, predicted: Tensor, **options: Any
) -> tuple[Tensor, Tensor | None]:
    _PAGE.require(False, "it is documented only for A2 and A3", on=[A5])
    by_row, logits = (highest, total, predicted), options["vocab_parallel_logits"]
    _PAGE.require({x.dtype for x in by_row} == {torch.float32}, "the statistics must be float32")
    is_alike = highest.dim() == 1 and {x.shape for x in by_row} == {highest.shape}
    _PAGE.require(is_alike, "the statistics must be 1-D and of one length")
    _PAGE.require(not options["label_smoothing"], "it does not support label_smoothing")
    is_alone = options["input"] is None and options["weight"] is None
    _PAGE.require(is_alone, "it takes no input and no weight")
    loss = total.log() - predicted
    if logits is None:
        return loss, None
    _PAGE.require(logits.dtype in FLOATS, f"it does not support {logits.dtype}")
    _PAGE.require(logits.shape[:-1] == highest.shape, "the logits must be 2-D, a row for each loss")
    count_hidden_copies(*by_row, logits)
    return loss, (logits.float() - highest[:, None]).exp() / total[:, None]


define(
    f"{_NAME}(Tensor logits_max, Tensor sum_exp_logits, Tensor predicted_logits, *, "
    "float? label_smoothing=0.0, Tensor? input=None, Tensor? weight=None, "
    "Tensor? vocab_parallel_logits=None) -> (Tensor, Tensor)",
    _loss,
)
