"""Reference: stock Megatron's optimizer step."""

from collections import Counter

import pytest
import torch

from tests.support.checkpoints import without
from tests.support.gpt import Job, Trainer
from tests.support.kernels import needs_emulator
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import syncs_of_a_step


def steps_on_given_gradients(dtype, distributed):
    """Gradients are planted, so that the optimizer alone is compared. The second overflows."""
    trainer = Trainer(Job(dtype=dtype, distributed_optimizer=distributed))
    generator, reports = torch.Generator().manual_seed(0), []
    for step in range(4):
        trainer.optimizer.zero_grad()
        for _, parameter in sorted(trainer.gpt.named_parameters()):
            parameter.main_grad.copy_(torch.randn(parameter.shape, generator=generator) * 64)
        if step == 1 and dtype == torch.float16:
            parameter.main_grad.view(-1)[0] = torch.inf
        updated, norm, _ = trainer.optimizer.step()
        reports.append((updated, float(norm or 0), trainer.optimizer.get_loss_scale().item()))
    return reports, dict(trainer.gpt.named_parameters())


@pytest.mark.parametrize(
    ("dtype", "distributed"),
    [
        (torch.float32, False),
        (torch.bfloat16, False),
        (torch.float16, False),
        (torch.float16, True),
    ],
    ids=str,
)
def test_steps_match_upstream(dtype, distributed):
    (reports, weights), (stock_reports, stock_weights) = (
        side(steps_on_given_gradients, dtype, distributed)[0] for side in (on_npu, on_reference)
    )
    torch.testing.assert_close(reports, stock_reports, rtol=1e-5, atol=0)
    torch.testing.assert_close(weights, stock_weights)
    assert [updated for updated, *_ in reports] == [True, dtype != torch.float16, True, True]


def operators_of_a_step():
    trainer = Trainer(Job(dtype=torch.bfloat16))
    trainer.run(1)  # The first step is audited, with operators of its own.
    trainer.forward_backward()
    with torch.autograd.profiler.profile() as profile:
        trainer.optimizer.step()
    operators = Counter(e.name for e in profile.function_events if e.name.startswith("aten::"))
    return operators, len(list(trainer.gpt.parameters()))


def test_a_step_runs_on_foreach_kernels_and_the_fused_adam():
    operators, _ = on_npu(operators_of_a_step)[0]
    for name in ("foreach_norm", "foreach_mul_", "foreach_copy_", "fused_adamw_"):
        assert operators[f"aten::_{name}"], name
    assert not operators["aten::_foreach_addcdiv_"]


def cost_of_a_step():
    from npu_adapter import emulator

    trainer = Trainer(Job(dtype=torch.bfloat16, distributed_optimizer=True))
    trainer.run(1)
    trainer.forward_backward()
    emulator.reset_usage()
    resting = emulator.usage().peak_memory
    trainer.optimizer.step()
    used, parameters = emulator.usage(), sum(p.numel() for p in trainer.gpt.parameters())
    return (used.peak_memory - resting) / parameters, used.syncs.total()


@needs_emulator
def test_a_step_needs_no_temporary_and_one_sync():
    ((temporary, syncs),) = on_npu(cost_of_a_step)
    assert temporary < 0.5 and syncs == syncs_of_a_step()
    assert on_npu(without, "optimizer_step", cost_of_a_step)[0][0] > 3


def steps_beside_torch(amsgrad):
    """One parameter misses a step, so the counts differ. torch's hooks must run once a step."""
    from npu_adapter.mcore.optimizer.fused_adam import FusedAdamW

    results = []
    for kind, device in (FusedAdamW, "npu"), (torch.optim.AdamW, "cpu"):
        weights = [torch.ones(size, device=device) for size in (3, 5, 0)]
        optimizer, calls = kind(weights, lr=0.1, amsgrad=amsgrad), []
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        for step in range(3):
            for weight in weights:
                weight.grad = weight * (step - 0.5)
            if step == 1:
                weights[0].grad = None
            optimizer.step()
        results.append((weights, optimizer.state_dict()["state"], len(calls)))
    torch.testing.assert_close(*results, check_device=False)


def test_the_state_is_that_of_torchs_adamw():
    on_npu(steps_beside_torch, False)
    assert "a parameter group sets amsgrad" in on_npu(steps_beside_torch, True).output


def test_off_the_norm_is_taken_tensor_by_tensor():
    operators, tensors = on_npu(operators_of_a_step, disable=["optimizer_step"])[0]
    assert not operators["aten::_foreach_norm"]
    assert operators["aten::linalg_vector_norm"] > tensors
