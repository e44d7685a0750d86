"""The kernel guard catches planted faults, passes hard inputs, and leaves a right call alone."""

import contextlib
import functools
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from npu_adapter.patching.catalogue import built_in_patches
from tests.support import faults, fp8_faults
from tests.support.faults import ADD, ATTENTION, FAULTS, planted
from tests.support.kernel_calls import CALLS, collectives, numbers, shaped
from tests.support.kernels import BF16, F32, distance, needs_emulator
from tests.support.ranks import on_npu

F16 = torch.float16
PATCH_OF = {name: patch.name for patch in built_in_patches() for name in patch.operators}


def run(call, dtype=BF16):
    torch.manual_seed(dist.get_rank())
    return CALLS.get(call, call)(dtype)


def meet_fault(operator, call, fault):
    from npu_adapter.ops import guard

    dtype = F32 if call == "optimizer" else BF16
    with guard.paused():
        right = run(call, dtype)
    with planted(operator, fault) as alarms:
        first, count = run(call, dtype), len(alarms)
        second = run(call, dtype)
    assert len(alarms) == count, "a kind is reported once"
    assert error_of(second, first) < 1e-6
    # Plain torch draws another dropout mask.
    return alarms, 0 if call == "dropout" else error_of(first, right)


def error_of(found, wanted):
    """An idle expert's gradient is all zeros, and so has no largest element to divide by."""
    pairs = list(zip(found, wanted, strict=True))
    assert not any(x.any() for x, y in pairs if not y.any())
    return distance(*zip(*((x, y) for x, y in pairs if y.any()), strict=True))


def outcome(function, *args):
    try:
        return function(*args)
    except Exception:
        return traceback.format_exc()


def meet_all_faults():
    return {name: outcome(meet_fault, name[0], *FAULTS[name]) for name in FAULTS}


@functools.cache
def met():
    return on_npu(meet_all_faults)


@needs_emulator
@pytest.mark.parametrize("name", FAULTS, ids=" ".join)
def test_a_planted_fault_is_caught_and_that_call_is_replaced(name):
    found = met()[0][name]
    assert not isinstance(found, str), found
    (alarms, error), operator = found, name[0]
    assert alarms and error < 2e-2
    for message in alarms:
        assert f"WRONG KERNEL: {operator} on rank 0, for " in message and "Ascend910" in message
        assert "CANN 9.0.0" in message and message in met().output
        assert message.endswith(f"NPU_ADAPTER_DISABLE={PATCH_OF.get(operator, 'optimizer_step')}")


def test_every_operator_has_a_planted_fault():
    assert set(PATCH_OF) <= {name for name, _ in FAULTS | fp8_faults.FAULTS} | set(IN_COLLECTIVES)


def with_one(value):
    def change(x):
        x.view(-1)[x.numel() // 2] = value
        return x

    return change


HARD = {
    "normal": lambda x: x,
    "outliers": lambda x: x * torch.where(torch.rand(x.shape[-1]) < 0.05, 2000, 1),
    "a common part": lambda x: x / 50 + 3 * torch.randn(x.shape[-1]),
    "equal rows": lambda x: x[:1].expand_as(x).clone(),
    "cancelling rows": lambda x: x[:1] * x.sign(),
    "every size": lambda x: x * 10 ** (3 * torch.randn(x.shape)).clamp(-12, 4),
    "subnormal in fp16": lambda x: x * 1e-6,
    "subnormal in fp32": lambda x: x * 1e-39,
    "squares underflow": lambda x: x * 1e-22,
    "overflow in fp16": lambda x: (x * 2e4).clamp(-6e4, 6e4),
    "zeros": torch.zeros_like,
    "inf": with_one(torch.inf),
    "NaN": with_one(torch.nan),
}


def meet_hard_inputs(names, dtypes):
    from npu_adapter.ops import guard

    for name in names:
        shaped["by"] = HARD[name]
        for dtype in dtypes:
            for call in CALLS:
                guard.verdicts.clear()
                run(call, dtype)
                guard.alarms[:] = [a if "|" in a else f"{name}|{call}|{a}" for a in guard.alarms]


@pytest.mark.parametrize(
    "dtypes", [[F16], pytest.param([BF16, F32], marks=pytest.mark.slow)], ids=str
)
def test_hard_inputs_raise_no_alarm(dtypes):
    on_npu(meet_hard_inputs, list(HARD), dtypes)


def usage_of(function, *args):
    from npu_adapter import emulator

    emulator.reset_usage()
    result, used = function(*args), emulator.usage()
    return result, (used.launches, used.syncs, used.collectives)


def leaves_right_calls_alone():
    from npu_adapter import emulator
    from npu_adapter.ops import guard

    for call in CALLS:
        guard.verdicts.clear()
        with guard.paused():
            run(call)
            wanted, cost = usage_of(run, call)
            on_ai_cpu = emulator.usage().ai_cpu
        states = torch.get_rng_state(), torch.npu.get_rng_state()
        first, first_cost = usage_of(run, call)
        assert all(map(torch.equal, first, wanted)) and first_cost != cost, call
        assert all(map(torch.equal, states, (torch.get_rng_state(), torch.npu.get_rng_state())))
        assert emulator.usage().ai_cpu == on_ai_cpu, call
        assert usage_of(run, call)[1] == cost, (call, guard.verdicts)


def checks_of(function):
    from npu_adapter.ops import guard

    guard.verdicts.clear()
    with mock.patch.object(guard, "compare_all", wraps=guard.compare_all) as compare:
        function()
    return compare.call_count


def checks_are_bounded():
    from npu_adapter.ops.attention import Options, Packing, attention
    from npu_adapter.ops.grouped_matmul import grouped_matmul

    x, weights = numbers(128, 2, 8).detach(), numbers(4, 16, 16).detach()

    def batches():
        for tokens in range(65, 129):
            cut = tokens * 7 % 60 + 1
            packing = Packing((cut, tokens), (cut, tokens))
            attention(*[x[:tokens]] * 3, Options(1, causal=True, packing=packing))
            grouped_matmul(
                x[:tokens].flatten(1), weights, (cut, tokens % 2, 0, tokens - cut - tokens % 2)
            )

    assert checks_of(batches) == 2
    zeros = functools.partial(grouped_matmul, x.flatten(1), weights * 0, [32] * 4)
    assert checks_of(lambda: [zeros() for _ in range(64)]) == 7


def zeros_and_overflows_prove_nothing():
    from npu_adapter.ops.grouped_matmul import grouped_matmul

    x, weights = numbers(64, 16, dtype=F16), numbers(2, 16, 16, dtype=F16)
    for factor in (0, torch.inf):
        with planted("npu_grouped_matmul", faults.scaled(0)) as alarms, torch.no_grad():
            grouped_matmul(x, weights * factor, (32, 32))
            assert not alarms
            grouped_matmul(x, weights, (32, 32))
            assert len(alarms) == 1


def stops_where_it_cannot_replace():
    from npu_adapter import KernelError
    from npu_adapter.ops import guard

    def stops(operator, fault, call, patch):
        with planted(operator, fault):
            for _ in range(2):
                with pytest.raises(KernelError, match=f"job stops.*NPU_ADAPTER_DISABLE={patch}$"):
                    run(call)

    stops(f"{ATTENTION}_grad", faults.other_dropout_mask, "dropout", "attention")
    stops(f"{ATTENTION}_grad", faults.scaled(0), "dropout", "attention")
    with mock.patch.object(guard, "LARGEST_COPY", 0):
        stops(ADD, FAULTS[ADD, "last tokens"][1], "onto ones", "grad_accumulation")
        stops("_fused_adamw_", faults.last_tensor_skipped, "optimizer", "optimizer_step")
        # Zeros need no copy, and a rehearsal comes before any damage.
        for operator, call, fault in (
            (ADD, "accumulate", FAULTS[ADD, "last tokens"][1]),
            ("_fused_adamw_", "optimizer", faults.moments_forgotten),
        ):
            alarms, error = meet_fault(operator, call, fault)
            assert alarms and error < 2e-2


def long_sums_are_taken_in_parts():
    from npu_adapter.ops import guard
    from npu_adapter.ops.guard import samples

    with mock.patch.object(samples, "PART", 1024):
        for call in CALLS:
            guard.verdicts.clear()
            run(call)
        for name in (f"{ATTENTION}_grad", "5% for keys"), ("npu_rms_norm_backward", "5% for gamma"):
            assert meet_fault(name[0], *FAULTS[name])[0]


def modes_and_recomputation_see_nothing():
    from torch.utils.flop_counter import FlopCounterMode

    from npu_adapter import KernelError
    from npu_adapter.ops import guard
    from npu_adapter.ops.attention import Options, attention
    from npu_adapter.parallel.selective_checkpoint import selective_checkpoint_context

    def gradient(dtype, dropout=0.0, **how):
        def region(x):
            y = attention(x, x, x, Options(0.25, causal=True, dropout=dropout))
            return torch.nn.functional.gelu(y @ y.mT)

        x = numbers(40, 1, 2, 16, dtype=dtype)
        return torch.autograd.grad((checkpoint(region, x, **how) if how else region(x)).sum(), x)

    selective = functools.partial(
        gradient, use_reentrant=False, context_fn=selective_checkpoint_context
    )
    guard.verdicts.clear()
    assert torch.equal(run(selective)[0], run(gradient)[0])
    with planted(ATTENTION, faults.scaled(0)) as alarms:
        recomputed = run(functools.partial(gradient, dropout=0.1, use_reentrant=False))
        assert torch.equal(recomputed[0], run(functools.partial(gradient, dropout=0.1))[0])
        assert len(alarms) == 1
        with pytest.raises(KernelError):
            run(selective)
    for context in (torch.inference_mode, lambda: torch.autocast("npu"), contextlib.nullcontext):
        x = numbers(40, 1, 2, 16, dtype=F32)
        with context(), FlopCounterMode(display=False) as counter:
            assert checks_of(lambda: attention(x.detach(), x.detach(), x.detach(), Options(4))) == 1  # noqa: B023
        assert not counter.get_total_flops()


def the_acceptance_test_sees_the_raw_kernel():
    from npu_adapter.acceptance import worker

    name = next(check.name for check in worker.load_checks() if "swiglu" in check.name)
    with planted("npu_swiglu", faults.scaled()) as alarms:
        assert worker.run(name, "")["outcome"] == "wrong" and not alarms


def off_means_off():
    import npu_adapter

    npu_adapter.undo("kernel_guard")
    assert checks_of(lambda: run("norm")) == 0
    npu_adapter.apply("kernel_guard")
    assert checks_of(lambda: run("norm")) == 2


@needs_emulator
@pytest.mark.parametrize(
    "claim",
    [
        leaves_right_calls_alone,
        checks_are_bounded,
        zeros_and_overflows_prove_nothing,
        stops_where_it_cannot_replace,
        long_sums_are_taken_in_parts,
        modes_and_recomputation_see_nothing,
        the_acceptance_test_sees_the_raw_kernel,
        off_means_off,
    ],
)
def test_the_guard(claim):
    on_npu(claim)


IN_COLLECTIVES = {
    "npu_all_gather_base_mm": [faults.scaled(0), faults.last_row_dropped(1)],
    "npu_mm_reduce_scatter_base": [faults.scaled(), faults.last_column_dropped()],
}


def one_rank_has_the_fault():
    from npu_adapter.ops import guard

    def on_rank_1(fault):
        return fault if dist.get_rank() else faults.called_with()

    for operator, each in IN_COLLECTIVES.items():
        for fault in each:
            alarms, error = meet_fault(operator, collectives, on_rank_1(fault))
            assert len(alarms) == 1 and operator in alarms[0] and error < 2e-2
    with planted("npu_swiglu", on_rank_1(faults.scaled())) as alarms:
        run("swiglu")
        assert len(alarms) == dist.get_rank()
        dist.barrier()  # A job's reduction of gradients.
        torch.optim.SGD([numbers(1)], 0.1).step()
        assert "npu_swiglu" not in usage_of(run, "swiglu")[1][0]
    for name in HARD:
        shaped["by"] = HARD[name if dist.get_rank() else "normal"]
        for dtype in (F16, BF16):
            guard.verdicts.clear()
            run(collectives, dtype)


@needs_emulator
def test_ranks_decide_alike():
    output = on_npu(one_rank_has_the_fault, world=2, deterministic=False).output
    assert output.count("WRONG KERNEL: npu_swiglu on rank 1") == 2
