"""Adding only the tokens' rows of an embedding's gradient, where a token may come many times."""

from __future__ import annotations

import torch

from npu_adapter.acceptance.comparison import noise, same
from npu_adapter.acceptance.definition import check, expect
from npu_adapter.acceptance.timings import Route, size, timing
from npu_adapter.ops.embedding import NotedLookups, add_rows


@check("an embedding's gradient, added by rows", "embedding")
def embedding_rows() -> None:
    table = torch.nn.Parameter(noise(1024, 256).bfloat16().to("npu"))
    before = noise(1024, 256)
    with NotedLookups():
        rows = torch.nn.functional.embedding((torch.randint(32, (2, 128)) * 31).to("npu"), table)
    rows.backward(noise(2, 128, 256).bfloat16().to("npu"))
    assert table.grad is not None
    total = before.to("npu")
    expect(add_rows(table.grad, total), "the gradient has lost the note of its rows")
    same("the sum", total, before + table.grad.cpu())


@timing("adding 4096 tokens' rows of a gradient, against all 151,936", "embedding")
def embedding() -> tuple[Route, Route]:
    shape = size(151936), size(1024)
    table = torch.nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16, device="npu"))
    with NotedLookups():
        rows = torch.nn.functional.embedding(
            torch.randint(shape[0], (size(4096),)).to("npu"), table
        )
    rows.backward(torch.ones_like(rows))
    gradient, total = table.grad, torch.zeros(shape, device="npu")
    assert gradient is not None
    expect(add_rows(gradient, total), "the gradient has lost the note of its rows")
    return lambda: add_rows(gradient, total), lambda: total.add_(gradient)
