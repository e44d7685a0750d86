"""Reference: stock Megatron accumulating in its DDP hook, as it fuses only with Apex; float64
torch.
"""

import sys

import pytest
import torch

from tests.support import gpt
from tests.support.rank import device, on_npu_side
from tests.support.ranks import RankFailure, compared_with, on_npu, on_reference

FUSED = {"gradient_accumulation_fusion": True}


def gradients_and_training(job):
    calls = []
    if on_npu_side():
        from megatron.core.tensor_parallel import layers

        kernels = vars(layers.fused_weight_gradient_mlp_cuda)
        for name, kernel in kernels.items():
            kernels[name] = lambda *args, kernel=kernel: (calls.append(1), kernel(*args))
    trainer = gpt.Trainer(job)
    trainer.model.zero_grad_buffer()
    trainer.forward_backward()
    gradients = {name: p.main_grad.clone() for name, p in trainer.gpt.named_parameters()}
    return gradients, len(calls), trainer.run(2)


@pytest.mark.parametrize(
    ("dtype", "in_fp32", "tolerance"),
    [(torch.float32, True, 1e-5), (torch.bfloat16, True, 3e-2), (torch.bfloat16, False, 3e-2)],
)
def test_main_grad_matches_stock_megatron_over_micro_batches(dtype, in_fp32, tolerance):
    job = gpt.Job(dtype=dtype, batch=3, ddp={"grad_reduce_in_fp32": in_fp32})
    expected, _, stock_run = on_reference(gradients_and_training, job)[0]
    found, calls, run = on_npu(gradients_and_training, job.but(config=FUSED))[0]
    linears = 2 * 4 + 1
    assert calls == linears * job.batch
    for name, gradient in expected.items():
        assert found[name].dtype == gradient.dtype
        assert (found[name] - gradient).norm() <= tolerance * gradient.norm(), name
    assert run["losses"] == pytest.approx(stock_run["losses"], rel=tolerance)


def with_deferred_embedding_gradient(job):
    return gpt.train(job), "fused_weight_gradient_mlp_cuda" in sys.modules


@pytest.mark.megatron(since="0.13")
def test_the_deferred_gradient_of_the_output_layer_is_accumulated_too():
    job = gpt.Job(steps=2, batch=2)
    expected = on_reference(gpt.train, job)[0]
    deferred = job.but(spec="te", pp=2, config={**FUSED, "defer_embedding_wgrad_compute": True})
    found, left_behind = on_npu(with_deferred_embedding_gradient, deferred, world=2)[1]
    assert found["grad_norms"] == pytest.approx(expected["grad_norms"], rel=1e-4)
    assert not left_behind


def accumulated(inputs, grad_output, main_grad):
    from npu_adapter.ops.grad_accumulation import accumulate

    inputs, grad_output, main_grad = (t.to(device()) for t in (inputs, grad_output, main_grad))
    accumulate(inputs, grad_output, main_grad)
    accumulate(inputs[:0], grad_output[:0], main_grad)
    return main_grad


def test_a_large_fp32_sum_keeps_a_small_half_precision_term_and_no_tokens_add_nothing():
    compared_with("float64 torch")
    torch.manual_seed(0)
    inputs, grad_output = torch.randn(2, 3, 4).bfloat16(), torch.randn(2, 3, 5).bfloat16()
    found = on_npu(accumulated, inputs, grad_output, torch.full((5, 4), 4096.0))[0]
    expected = torch.einsum("sbo,sbi->oi", grad_output.double(), inputs.double())
    torch.testing.assert_close(found.double() - 4096, expected, rtol=2**-8, atol=1e-3)


def train_without_the_patch():
    import npu_adapter

    npu_adapter.undo("grad_accumulation")
    gpt.train(gpt.Job(config=FUSED))


def test_off_the_linears_refuse_the_option():
    with pytest.raises(RankFailure, match="fused_weight_gradient_mlp_cuda module is not found"):
        on_npu(train_without_the_patch)
