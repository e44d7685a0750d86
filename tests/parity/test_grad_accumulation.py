"""Reference: stock Megatron accumulating in its DDP hook, as it fuses only with Apex; float64
torch.
"""

import sys

import pytest
import torch

from tests.support import gpt
from tests.support.errors import error_of
from tests.support.kernels import unguarded
from tests.support.moe import moe_job, operators_of
from tests.support.rank import device, on_npu_side
from tests.support.ranks import compared_with, on_npu, on_reference

KERNEL = "npu::npu_grouped_matmul_add_"
ROW = "Weight gradients added in the matmul"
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
    torch.testing.assert_close(found.double() - 4096, expected, rtol=0, atol=1e-3)


COUNTS = [0, 3, 0, 5, 2]
# Where each expert's matrix lies in the buffer, and the launches that this takes.
PLACES = {(1, 2, 3, 4, 5): 1, (5, 4, 3, 2, 1): 3, (0, 1, 2, 4, 5): 2, (0, 2, 3, 4, 5): 1}


@unguarded
def accumulate_in_places(is_missing):
    import torch_npu

    from npu_adapter.ops.fallback import fallbacks
    from npu_adapter.ops.grad_accumulation import accumulate_grouped

    kernel, launches, found = torch_npu.npu_grouped_matmul_add_, [], {}

    def counted(*args):
        launches.append(1)
        if is_missing:
            raise RuntimeError(
                "aclnnGroupedMatmulAdd or aclnnGroupedMatmulAddGetWorkspaceSize not in "
                "libopapi.so, or libopapi.sonot found."
            )
        return kernel(*args)

    torch_npu.npu_grouped_matmul_add_ = counted
    # Small integers, whose products and sums are exact in every dtype.
    x, dy, exact = (torch.randint(-3, 4, s).double() for s in ((10, 8), (10, 6), (7, 6, 8)))
    operands = x.bfloat16().to(device()), dy.bfloat16().to(device())
    buffer = exact.float().to(device())
    for places in PLACES:
        launches.clear()
        accumulate_grouped(*operands, [buffer[place] for place in places], COUNTS)
        for place, rows, gradient in zip(places, x.split(COUNTS), dy.split(COUNTS), strict=True):
            exact[place] += gradient.t() @ rows
        assert torch.equal(buffer.cpu().double(), exact), places
        found[places] = len(launches)
    error = error_of(accumulate_grouped, *operands, list(buffer[:5].mT), COUNTS)
    return found, [reason for _, reason in fallbacks], error


def test_experts_that_are_adjacent_share_a_launch_and_their_neighbours_are_untouched():
    compared_with("float64 torch")
    launches, fallbacks, error = on_npu(accumulate_in_places, False)[0]
    assert launches == PLACES and not fallbacks
    assert "do not fit 5 main_grad of [[8, 6]]" in error


def test_a_cann_without_the_kernel_is_asked_once():
    launches, fallbacks, _ = on_npu(accumulate_in_places, True)[0]
    assert sum(launches.values()) == 1 and fallbacks == ["this CANN does not have it"]


def expert_gradients(job, options):
    """For each of `options`: the reduced gradients of two steps, and whether the kernel ran."""
    from megatron.core import parallel_state

    def two_steps(trainer):
        found = []
        for _ in range(2):
            trainer.model.zero_grad_buffer()
            trainer.forward_backward()
            found.append({n: p.main_grad.clone() for n, p in trainer.gpt.named_parameters()})
        trainer.optimizer.step()
        return found

    results = []
    for option in options:
        trainer = gpt.Trainer(job.but(config={**job.config, **option}))
        found, operators = operators_of(two_steps, trainer)
        results.append((found, KERNEL in operators))
        parallel_state.destroy_model_parallel()
    return results


@pytest.mark.parametrize(
    ("spec", "tp", "ep"),
    [
        pytest.param("local", 1, 1, marks=pytest.mark.feature(ROW)),
        pytest.param("te", 1, 2, marks=pytest.mark.megatron(since="0.16")),
        pytest.param("te", 2, 1, marks=pytest.mark.megatron(since="0.16")),
    ],
)
def test_grouped_experts_get_the_gradients_that_megatrons_hook_would_add(spec, tp, ep):
    layout = {"expert_model_parallel_size": ep, "sequence_parallel": tp > 1}
    job = moe_job(torch.bfloat16, spec, moe_grouped_gemm=True, num_moe_experts=8, **layout)
    # Buckets that end between two experts of one linear.
    ddp = {"grad_reduce_in_fp32": True, "overlap_grad_reduce": True, "bucket_size": 2500}
    options = [{}, FUSED, {"gemm_gradient_accumulation_fusion": True}]
    for (expected, ran), *fused in on_npu(
        expert_gradients, job.but(tp=tp, batch=2, ddp=ddp), options, world=tp * ep
    ):
        assert not ran
        for found, ran in fused:
            assert ran
            for ours, theirs in zip(found, expected, strict=True):
                # The hook's were rounded to bf16 once for each micro-batch.
                for name, gradient in theirs.items():
                    assert (ours[name] - gradient).norm() <= 2**-8 * gradient.norm(), name


def train_without_the_patch():
    import npu_adapter

    npu_adapter.undo("grad_accumulation")
    return gpt.train(gpt.Job(config=FUSED))


@pytest.mark.deterministic
def test_off_the_option_is_dropped_with_a_notice():
    results = on_npu(train_without_the_patch)
    assert "needs the patch grad_accumulation" in results.output
    torch.testing.assert_close(results[0], on_npu(gpt.train, gpt.Job())[0])
