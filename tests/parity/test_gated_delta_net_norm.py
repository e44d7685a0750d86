"""Reference: stock Megatron's gated delta net on one rank."""

import pytest
import torch

from tests.parity.test_gated_delta_net import JOB, DeltaNet
from tests.support.ranks import on_npu, on_reference


def gradient_of_the_norm(job):
    trainer = DeltaNet(job)
    trainer.forward_backward()
    return trainer.gpt.decoder.layers[0].self_attention.out_norm.weight.main_grad


@pytest.mark.megatron(since="0.16")
def test_each_rank_has_the_whole_gradient():
    job = JOB.but(sequence=16)
    (stock,) = on_reference(gradient_of_the_norm, job)
    for found in on_npu(gradient_of_the_norm, job.but(tp=2), world=2):
        torch.testing.assert_close(found, stock, rtol=1e-4, atol=1e-6)
