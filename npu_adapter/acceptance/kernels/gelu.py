"""``F.gelu`` in both forms. The two differ by less than 16-bit floats show."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from npu_adapter.acceptance.definition import check, expect


@check("GELU and its gradient, in the exact and in the tanh form", "gelu", name="gelu")
def both_forms() -> str:
    worst = 0.0
    for form in ("none", "tanh"):
        results = []
        for device, dtype in (("npu", torch.float32), ("cpu", torch.float64)):
            x = torch.linspace(-5, 5, 4096).to(device, dtype).requires_grad_()
            y = F.gelu(x, approximate=form)
            y.sum().backward()
            assert x.grad is not None
            results.append(torch.stack([y.detach(), x.grad]).cpu().double())
        error = (results[0] - results[1]).abs().max().item()
        # The other form would be off by 4.7e-4.
        expect(error < 2e-4, f'with approximate="{form}" the error is {error:.1e}')
        worst = max(worst, error)
    return f"largest error {worst:.1e}"
