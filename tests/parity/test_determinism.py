"""Reference: stock Megatron, and the same job run a second time."""

import os

import pytest
import torch

from tests.support import arguments
from tests.support.errors import error_of
from tests.support.gpt import Job, Trainer, transformer_config
from tests.support.ranks import on_npu, on_reference

ASKED = Job(sequence=64, config={"deterministic_mode": True})


def last_gradients(job):
    trainer = Trainer(job)
    trainer.run(2)
    return torch.cat([p.main_grad.flatten() for p in trainer.gpt.parameters()])


def repeats(job, **options):
    runs = [on_npu(last_gradients, job, **options) for _ in range(2)]
    return torch.equal(runs[0][0], runs[1][0])


@pytest.mark.feature("Deterministic mode")
def test_a_job_repeats_bit_for_bit_when_its_config_asks():
    assert repeats(ASKED)


def test_its_gradients_are_stock_megatrons():
    (found,), (expected,) = (side(last_gradients, ASKED) for side in (on_npu, on_reference))
    assert (found - expected).norm() < 1e-5 * expected.norm()


def test_off_asking_is_not_enough():
    assert not repeats(ASKED, disable=["determinism"])


def after_the_flag():
    def state():
        return torch.are_deterministic_algorithms_enabled(), os.environ.get("HCCL_DETERMINISTIC")

    arguments.validate()
    before = state()
    args = arguments.validate("--deterministic-mode --use-flash-attn")
    after = state()
    os.environ["HCCL_DETERMINISTIC"] = "false"
    return before, after, args.use_flash_attn, error_of(transformer_config, ASKED)


def test_the_flag_needs_no_nccl_variable_and_reaches_hccl():
    (result,) = on_npu(after_the_flag, init=False, training=True)
    assert result[:3] == ((False, None), (True, "true"), True)
    assert "HCCL_DETERMINISTIC is 'false'" in result[3]
