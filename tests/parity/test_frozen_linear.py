"""Reference: stock Megatron on one rank, with no weight frozen."""

import pytest
import torch

from tests.support import specs
from tests.support.checkpoints import without
from tests.support.optimizers import fresh
from tests.support.rank import on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import layer_specs

JOB = specs.MODELS["gpt"].but(optimizer={"lr": 0.0, "clip_grad": 0.0})
QKV = "decoder.layers.0.self_attention.linear_qkv.bias"


class OnlyBiases(specs.Trainer):
    def build_gpt(self):
        gpt = super().build_gpt()
        for name, parameter in gpt.named_parameters():
            parameter.requires_grad_(name.endswith(".bias") or not on_npu_side())
        return gpt


def gradients(jobs):
    """Of the linears' biases, in the second step."""
    found = []
    for job in jobs:
        run = fresh(job, OnlyBiases)
        run.run(2)
        biases = [(n, p) for n, p in run.gpt.named_parameters() if n.endswith(".bias")]
        found.append({name: p.main_grad.clone() for name, p in biases if ".linear_" in name})
    return found


@pytest.fixture(scope="module")
def stock():
    return on_reference(gradients, [JOB])[0][0]


@pytest.mark.feature("Biases beside frozen weights")
def test_biases_get_the_gradients_that_they_have_beside_trained_weights(stock):
    split = JOB.but(tp=2, spec=layer_specs()[-1])
    scattered = specs.configured(split, sequence_parallel=True, gradient_accumulation_fusion=True)
    jobs = [JOB.but(ddp={"overlap_grad_reduce": True}), split, scattered]
    jobs.append(specs.configured(scattered, tp_comm_overlap=True))
    for rank, results in enumerate(on_npu(gradients, jobs, world=2)):
        for job, found in zip(jobs, results, strict=True):
            for name, whole in stock.items():
                is_split = job.tp == 2 and name.endswith(("qkv.bias", "fc1.bias"))
                wanted = whole.chunk(2)[rank] if is_split else whole
                torch.testing.assert_close(found[name], wanted, rtol=1e-3, atol=1e-6)


def test_off_a_bias_gets_nothing(stock):
    assert stock[QKV].any()
    assert not on_npu(without, "frozen_linear", gradients, [JOB])[0][0][QKV].any()
