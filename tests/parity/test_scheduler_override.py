"""Reference: stock Megatron's scheduler in a job that is not interrupted."""

import pytest

from tests.support import gpt
from tests.support.checkpoints import without
from tests.support.ranks import on_npu, on_reference


def start(lr, **choice):
    from megatron.core import parallel_state
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    parallel_state.destroy_model_parallel()
    trainer = gpt.Trainer(gpt.Job(batch=1, optimizer={"lr": lr}))
    schedule = 0.0, lr, 0.0, 0, 10, "linear", 0.0, 0.0, 10, "constant"
    return trainer, OptimizerParamScheduler(trainer.optimizer, *schedule, **choice)


def rates_after(steps, trainer, scheduler):
    scheduler.step(steps)
    return [group["lr"] for group in trainer.optimizer.param_groups]


def uninterrupted():
    return [rates_after(5, *start(lr)) for lr in (0.004, 0.01)]


def rates_after_a_resume():
    import npu_adapter

    def resume(override):
        choice = {"use_checkpoint_opt_param_scheduler": not override}
        trainer, scheduler = start(0.004, override_opt_param_scheduler=override, **choice)
        trainer.optimizer.load_state_dict(first.optimizer.state_dict())
        scheduler.load_state_dict(saved.state_dict())
        return rates_after(3, trainer, scheduler)

    first, saved = start(0.01)
    first.run(1)
    saved.step(2)
    unfixed = without("scheduler_override", resume, True)
    npu_adapter.apply("scheduler_override")
    return resume(True), resume(False), unfixed


@pytest.mark.feature("A resume with another learning rate")
def test_an_override_sets_the_rate_of_every_group():
    overridden, kept, unfixed = on_npu(rates_after_a_resume)[0]
    new, old = on_reference(uninterrupted)[0]
    assert overridden == new == pytest.approx([0.004 / 2] * 2)
    assert kept == unfixed == old == pytest.approx([0.01 / 2] * 2)
