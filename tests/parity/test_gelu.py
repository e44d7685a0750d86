"""Reference: torch's GELU, and stock Megatron, on the reference device."""

import os

import pytest
import torch
import torch.nn.functional as F

from tests.support import stock_mends
from tests.support.gpt import Job, Trainer
from tests.support.rank import device, on_npu_side
from tests.support.ranks import on_npu, on_reference

# The two forms are 4.7e-4 apart, and their slopes 8.7e-4.
CLOSE = {"rtol": 0, "atol": 2e-5}
EXPERTS = {
    "num_moe_experts": 2,
    "moe_grouped_gemm": False,
    "moe_shared_expert_intermediate_size": 16,
}
JOBS = {
    "dense": Job(llama=False),
    "gated": Job(llama=False, config={"gated_linear_unit": True}),
    "experts": Job(config={"activation_func": F.gelu, **EXPERTS}),
}


def every_way():
    def points():
        return torch.linspace(-4, 4, 64).to(device()).view(8, 8).t()

    results = {}
    for form in ("none", "tanh"):
        for way in (torch.nn.GELU(form), lambda x, form=form: F.gelu(x, approximate=form)):
            y = way(x := points().requires_grad_())
            (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
            (curvature,) = torch.autograd.grad(slope.sum(), x)
            results[form, isinstance(way, torch.nn.Module)] = y, slope, curvature
        results[form, "in place"] = torch.ops.aten.gelu_(points(), approximate=form)
        results[form, "out"] = F.gelu(points(), approximate=form, out=points().new_empty(0))
    return results


def on_off_and_on():
    import npu_adapter

    os.environ["NPU_ADAPTER_CHIP"] = "A2"  # An A5 has the exact form without the patch too.
    results = [every_way()]
    for switch in (npu_adapter.undo, npu_adapter.apply):
        switch("gelu")
        results.append(every_way())
    return results, F.gelu is torch._C._nn.gelu


def test_every_way_to_call_it_gets_the_form_asked_for_and_without_the_patch_tanh():
    (((on, off, again), is_stock),), (stock,) = on_npu(on_off_and_on), on_reference(every_way)
    assert is_stock
    torch.testing.assert_close([on, again], [stock, stock], **CLOSE)
    torch.testing.assert_close(off["none", True][:2], stock["tanh", True][:2], **CLOSE)
    assert (off["none", True][0] - stock["none", True][0]).abs().max() > 4e-4


def gradients_of_two_steps(job):
    if not on_npu_side():
        stock_mends.let_the_router_run()
    trainer, seen = Trainer(job), []
    step = trainer.optimizer.step

    def recording_step():
        seen.append(torch.cat([p.main_grad.flatten() for p in trainer.gpt.parameters()]))
        return step()

    trainer.optimizer.step = recording_step
    return trainer.run(2)["losses"], torch.stack(seen)


def distance(ours, stock):
    return ((ours[1] - stock[1]).norm(dim=1) / stock[1].norm(dim=1)).max()


@pytest.mark.feature("GELU in its exact form")
@pytest.mark.parametrize("name", JOBS)
def test_training_has_stocks_gradients(name):
    ours, stock = (side(gradients_of_two_steps, JOBS[name])[0] for side in (on_npu, on_reference))
    assert ours[0] == pytest.approx(stock[0], rel=1e-5)
    assert distance(ours, stock) < 1e-5
    if name == "dense":
        off = {"disable": ["gelu"], "env": {"NPU_ADAPTER_CHIP": "A2"}}
        assert distance(on_npu(gradients_of_two_steps, JOBS[name], **off)[0], stock) > 3e-5
