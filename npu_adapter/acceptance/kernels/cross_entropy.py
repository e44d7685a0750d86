"""The loss in blocks of rows, whose operators read and write views of one buffer."""

from __future__ import annotations

import torch

from npu_adapter.acceptance.comparison import close, margin, noise, same
from npu_adapter.acceptance.definition import check
from npu_adapter.ops.cross_entropy import cross_entropy
from npu_adapter.ops.fallback import KERNEL_DTYPES


@check("the loss in blocks of rows", "cross_entropy")
def loss_in_blocks() -> str:
    errors = []
    # A row as long as a real vocabulary takes the softmax several passes.
    cases = [*((dtype, 200, 1001) for dtype in KERNEL_DTYPES), (torch.bfloat16, 4, 151936)]
    for dtype, rows, width in cases:
        target, upstream = torch.randint(width, (rows,)), noise(rows)
        logits = (noise(rows, width) * 3).to(dtype)
        ours, theirs = logits.to("npu").requires_grad_(), logits.double().requires_grad_()
        got = cross_entropy(ours, target.to("npu"), None)
        wanted = torch.nn.functional.cross_entropy(theirs, target, reduction="none")
        got.backward(upstream.to("npu"))
        wanted.backward(upstream.double())
        assert theirs.grad is not None
        errors.append(close("the loss", got, wanted, torch.float32))
        errors.append(close("the gradient of the logits", ours.grad, theirs.grad, dtype))
        same("the logits after the loss", ours.detach(), logits)
    return margin(*errors)
