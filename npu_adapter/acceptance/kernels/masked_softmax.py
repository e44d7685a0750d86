"""``npu_scaled_masked_softmax``."""

from __future__ import annotations

from functools import partial

import torch
import torch_npu

from npu_adapter.acceptance import plain
from npu_adapter.acceptance.comparison import bf16_noise, close, compare, margin, noise
from npu_adapter.acceptance.definition import check, probe
from npu_adapter.ops.masked_softmax import masked_softmax


@check(
    "npu_scaled_masked_softmax",
    "masked_softmax",
    name="masked_softmax",
)
def scaled_and_causal() -> str:
    mask = plain.band(64, 96)
    return margin(
        compare(
            partial(masked_softmax, mask=mask.to("npu"), scale=0.5),
            lambda scores: (scores * 0.5).masked_fill(mask, -torch.inf).softmax(-1),
            {"the scores": noise(2, 4, 64, 96)},
        )
    )


@probe("npu_scaled_masked_softmax takes lengths that are multiples of 16")
def short_softmax() -> None:
    (x, on_host), hidden = bf16_noise(1, 2, 48, 48), plain.band(48, 48)[None, None]
    got = torch_npu.npu_scaled_masked_softmax(x, hidden.to("npu"), 1.0, False)
    close("the result", got, on_host.masked_fill(hidden, -torch.inf).softmax(-1), torch.bfloat16)
