"""Reference: stock Megatron's optimizer step."""

from collections import Counter

import pytest
import torch

from tests.support.gpt import Job, Trainer
from tests.support.ranks import on_npu, on_reference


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
    trainer.forward_backward()
    with torch.autograd.profiler.profile() as profile:
        trainer.optimizer.step()
    operators = Counter(e.name for e in profile.function_events if e.name.startswith("aten::"))
    return operators, len(list(trainer.gpt.parameters()))


def test_a_step_runs_on_foreach_kernels():
    operators, _ = on_npu(operators_of_a_step)[0]
    for name in ("norm", "mul_", "copy_", "lerp_", "addcdiv_"):
        assert operators[f"aten::_foreach_{name}"], name


def test_off_the_norm_is_taken_tensor_by_tensor():
    operators, tensors = on_npu(operators_of_a_step, disable=["optimizer_step"])[0]
    assert not operators["aten::_foreach_norm"]
    assert operators["aten::linalg_vector_norm"] > tensors
