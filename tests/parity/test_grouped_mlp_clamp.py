"""Reference: stock Megatron's sequential experts."""

import pytest
import torch

from tests.support import gpt, stock_mends
from tests.support.moe import EXPERTS
from tests.support.rank import device, on_npu_side
from tests.support.ranks import on_npu, on_reference


def through_experts(grouped):
    """Every weight of a matrix is the same, so both kinds of experts hold one model."""
    if not on_npu_side():
        stock_mends.let_the_router_run()
    config = {**EXPERTS, "activation_func_clamp_value": 0.2, "glu_linear_offset": 1.0}
    job = gpt.Job(dtype=torch.bfloat16, config=config | {"moe_grouped_gemm": grouped})
    trainer = gpt.Trainer(job)
    trainer.run(1)
    experts = trainer.gpt.decoder.layers[0].mlp.experts
    for weight in experts.parameters():
        weight.data.fill_(1 / 32)
    counts = torch.full((experts.num_local_experts,), 4)
    rows = torch.linspace(-1, 1, int(counts.sum()))[:, None].repeat(1, 32)
    rows = rows.to(device(), torch.bfloat16).requires_grad_()
    output, _ = experts(rows, counts, torch.full((len(rows),), 0.5).to(rows))
    output.sum().backward()
    return type(experts).__name__, (output.detach().float(), rows.grad.float() / 32)


@pytest.mark.megatron(since="0.15", until="0.16")
@pytest.mark.feature("Gates, clamps and uneven recomputation")
def test_the_local_specs_grouped_experts_clamp_and_shift():
    ((kind, found),) = on_npu(through_experts, True)
    ((_, expected),) = on_reference(through_experts, False)
    assert kind == "GroupedMLP"
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=1e-3)
