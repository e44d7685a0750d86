"""Reference: stock Megatron's vocab_parallel_cross_entropy, and float64 torch."""

import os
from unittest import mock

import pytest
import torch

from tests.support import gpt
from tests.support.chips import ranks_are_a5
from tests.support.kernels import needs_emulator, traced_training
from tests.support.moe import operators_of
from tests.support.rank import device, on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

KERNEL = "npu_fused_cross_entropy_loss_with_max_sum"
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def cases():
    """Whole logits, targets and the losses' gradients. 2 x 1001 makes a shard's rows unaligned."""
    generator = torch.Generator().manual_seed(0)
    for dtype in DTYPES:
        for shape in ((3, 1, 6), (75, 2, 2002)):
            logits = torch.randn(shape, generator=generator) * 3
            target = torch.randint(shape[-1], shape[:-1], generator=generator)
            upstream = torch.randn(shape[:-1], generator=generator) * 64
            target[:3, 0] = torch.tensor([1, 2, 0])
            logits[0, 0, 1] = -300  # Its probability underflows in fp32.
            logits[1, 0, 2] = 20  # The model is nearly sure.
            logits[2, 0, shape[-1] // 2 :] = -torch.inf  # A whole shard is masked.
            if len(target) > 3:
                target[3, 0] = -100
            yield logits.to(dtype), target, upstream


def losses_and_gradients(tp):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    gpt.start_megatron(tp)
    group = parallel_state.get_tensor_model_parallel_group()
    found = []
    for whole, target, upstream in cases():
        shard = whole.chunk(tp, -1)[group.rank()].contiguous()
        leaf = shard.to(device(), copy=True).requires_grad_()
        logits, target = leaf.clone(), target.to(device())
        loss = tensor_parallel.vocab_parallel_cross_entropy(logits, target)
        loss.backward(upstream.to(device()))
        found.append((loss.detach(), leaf.grad))
        if on_npu_side():
            assert torch.equal(logits.cpu(), shard), "the caller's logits were changed"
            assert torch.equal(fused_vocab_parallel_cross_entropy(logits, target, group), loss)
    smoothed = tensor_parallel.vocab_parallel_cross_entropy(leaf[4:] * 1, target[4:], 0.1)
    return found, (smoothed.detach(), *torch.autograd.grad(smoothed.sum(), leaf))


@pytest.mark.parametrize("tp", [1, 2])
def test_losses_and_gradients_are_as_accurate_as_megatrons(tp):
    ours, stock = (run(losses_and_gradients, tp, world=tp) for run in (on_npu, on_reference))
    for rank in range(tp):
        torch.testing.assert_close(ours[rank][1], stock[rank][1])
        for case, found, expected in zip(cases(), ours[rank][0], stock[rank][0], strict=True):
            whole, target, upstream = case
            torch.testing.assert_close(found[0], expected[0], rtol=1e-6, atol=2e-6)
            picked = torch.nn.functional.one_hot(target.clamp_min(0), whole.shape[-1])
            exact = whole.double().softmax(-1) - picked * (target >= 0)[..., None]
            exact = (exact * upstream[..., None]).chunk(tp, -1)[rank]
            error, stock_error = ((got[1] - exact).norm() for got in (found, expected))
            assert found[1].dtype == whole.dtype
            if whole.dtype == torch.float32:
                assert error <= 1e-6 * exact.norm()
                continue
            # The probability and the product are rounded, and in bf16 the factor too.
            roundings = (
                (3 if whole.dtype == torch.bfloat16 else 2) * torch.finfo(whole.dtype).eps / 2
            )
            torch.testing.assert_close(found[1].double(), exact, rtol=roundings, atol=2e-5)
            if whole.numel() > 1000:
                assert error <= (1.05 if whole.dtype == torch.bfloat16 else 1.5) * stock_error


@pytest.mark.feature("Loss in blocks")
def test_training_matches_stock_megatron():
    job = gpt.Job(steps=3, vocabulary=1024)
    expected = on_reference(gpt.train, job)[0]
    found = on_npu(gpt.train, job.but(config={"cross_entropy_loss_fusion": True}))[0]
    assert found["losses"] == pytest.approx(expected["losses"], rel=1e-5)
    assert found["grad_norms"] == pytest.approx(expected["grad_norms"], rel=1e-4)


@pytest.mark.feature("Loss in blocks")
def test_bf16_training_takes_the_sums_from_the_kernel():
    job = gpt.Job(steps=3, vocabulary=1024, dtype=torch.bfloat16)
    found, operators = on_npu(traced_training, job)[0]
    assert (f"npu::{KERNEL}" in operators) == (not ranks_are_a5())  # It is not documented there.
    assert_same_run(found, on_reference(gpt.train, job)[0], 2e-2, relative=True)


def on_each_route():
    from npu_adapter.ops.cross_entropy import cross_entropy
    from npu_adapter.ops.fallback import fallbacks, missing

    whole, target, upstream = list(cases())[1]

    def run():
        logits = whole.to(device()).requires_grad_()
        loss = cross_entropy(logits, target.to(device()), None)
        return loss.detach(), *torch.autograd.grad(loss, logits, upstream.to(device()))

    routes = [operators_of(run)]
    with mock.patch.dict(os.environ, NPU_ADAPTER_CHIP="A5"):
        routes.append(operators_of(run))
    assert not fallbacks
    missing.add(KERNEL)
    routes.append(operators_of(run))
    assert [operator for operator, _ in fallbacks] == [KERNEL]
    assert [f"npu::{KERNEL}" in operators for _, operators in routes] == [True, False, False]
    return [results for results, _ in routes]


@needs_emulator
def test_an_a5_and_a_cann_without_the_kernel_get_the_same_in_plain_torch():
    on_kernel, *others = on_npu(on_each_route, env={"NPU_ADAPTER_CHIP": "A2"})[0]
    for loss, gradient in others:
        torch.testing.assert_close(loss, on_kernel[0], rtol=1e-6, atol=2e-6)
        torch.testing.assert_close(gradient, on_kernel[1])


def cost_of_the_loss(patched):
    import npu_adapter
    from npu_adapter import emulator

    if not patched:
        npu_adapter.undo("cross_entropy")
    from megatron.core.tensor_parallel import cross_entropy

    gpt.start_megatron()
    logits = torch.randn(256, 1, 4096).bfloat16().npu().requires_grad_()
    target = torch.randint(4096, (256, 1)).npu()
    emulator.reset_usage()
    resting = emulator.usage().peak_memory
    cross_entropy.vocab_parallel_cross_entropy(logits, target).sum().backward()
    held = emulator.usage().peak_memory - resting
    emulator.reset_usage()  # The guard has waited for its one check.
    cross_entropy.vocab_parallel_cross_entropy(logits, target).sum().backward()
    return held / logits.numel(), emulator.usage().syncs.total()


@needs_emulator
def test_it_holds_two_bytes_for_each_logit_and_the_host_never_waits():
    held, syncs = on_npu(cost_of_the_loss, True)[0]
    assert held < 2.1 and syncs == 0
    held, syncs = on_npu(cost_of_the_loss, False)[0]
    assert held > 6 and syncs == 2


def errors_in_bf16():
    """Against float64, over those of transformers' loss, which is fp32 and rounds once."""
    from npu_adapter.ops.cross_entropy import cross_entropy

    torch.manual_seed(0)
    ratios = []
    for spread, lead in (0.1, 0), (3, 0), (3, 12), (3, 20), (10, 0):
        logits, target = torch.randn(128, 4096) * spread, torch.randint(4096, (128,))
        logits[range(128), target] += lead
        logits = logits.bfloat16()
        upstream = torch.full((128,), (1 + 0.99 * 2**-8) / 128)  # It rounds as badly as any.
        ours, theirs, exact = (x.requires_grad_() for x in (logits.npu(), logits, logits.double()))
        cross_entropy(ours, target.npu(), None).backward(upstream.npu())
        for x in theirs.float(), exact:
            torch.nn.functional.cross_entropy(x, target, reduction="none").backward(upstream)
        found, allowed = ((x.grad.cpu() - exact.grad).norm() for x in (ours, theirs))
        ratios.append(float(found / allowed))
    return ratios


def test_bf16_gradients_are_near_the_best_possible_from_untrained_to_sure_models():
    assert max(on_npu(errors_in_bf16)[0]) < 1.1
