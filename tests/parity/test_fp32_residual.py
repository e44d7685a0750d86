"""Reference: stock Megatron in fp32."""

import pytest
import torch

from tests.support import gpt
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

JOB = gpt.Job(steps=2, batch=2)


def train_with_an_fp32_residual(stages):
    job = JOB.but(pp=stages, dtype=torch.bfloat16, config={"fp32_residual_connection": True})
    trainer, types = gpt.Trainer(job), set()
    layer = trainer.gpt.decoder.layers[-1]
    layer.register_forward_hook(lambda _, inputs, outputs: types.add(outputs[0].dtype))
    return trainer.run(job.steps), types


FEATURE = [pytest.mark.megatron(until="0.16"), pytest.mark.feature("An fp32 residual")]


@pytest.mark.parametrize(
    "stages", [pytest.param(1, marks=FEATURE), pytest.param(2, marks=pytest.mark.slow)]
)
def test_an_fp32_residual_stays_so(stages):
    (stock,) = on_reference(gpt.train, JOB)
    for run, types in on_npu(train_with_an_fp32_residual, stages, world=stages):
        assert types == {torch.float32}
        assert_same_run(run, stock, 2e-2, relative=True)
