"""The embedding's gradient, added to ``main_grad`` by rows."""

from __future__ import annotations

import torch

from npu_adapter.acceptance.comparison import bf16_noise, close, margin, noise, same
from npu_adapter.acceptance.definition import check
from npu_adapter.ops.embedding import embedding
from npu_adapter.ops.masked_writes import MaskedFills


@check("the embedding's rows add up in main_grad", "embedding")
def gradient_by_rows() -> str:
    tokens = torch.randint(50, (2, 200))  # Most of them repeat.
    (weight, _), (upstream, upstream_on_host) = bf16_noise(64, 96), bf16_noise(2, 200, 96)
    before = noise(64, 96)
    main_grad = before.repeat(2, 1).to("npu")[64:]
    embedding(tokens.to("npu"), weight.requires_grad_(), lambda _: main_grad).backward(upstream)
    wanted = before.double().index_add(0, tokens.flatten(), upstream_on_host.flatten(0, 1))
    return margin(close("main_grad", main_grad, wanted, torch.float32))


@check("the rows of another shard's tokens are zeroed by a fill", "embedding")
def masked_rows() -> None:
    rows, mask = noise(2, 200, 96), noise(2, 200) > 0
    on_device = rows.to("npu")
    with MaskedFills():
        on_device[mask.to("npu"), :] = 0.0
    same("the masked rows", on_device, rows * ~mask[..., None])
