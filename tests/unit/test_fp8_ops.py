"""FP8's quantisers equal torchao's bit for bit, and the guard catches a wrong kernel."""

import functools

import pytest
import torch

from tests.support import fp8
from tests.support.faults import planted
from tests.support.fp8 import E4M3, E5M2
from tests.support.fp8_faults import CALLS, FAULTS
from tests.support.kernels import needs_emulator
from tests.support.ranks import compared_with, on_npu

STATELESS = fp8.RECIPES[:3]
COUNTS = 70, 0, 1, 129
pytestmark = needs_emulator


def inputs():
    torch.manual_seed(0)
    heavy = torch.randn(200, 300) * 10 ** (2 * torch.randn(200, 300))
    # Every bf16 mantissa as a block's maximum, 448 and its neighbours among them, and ties below.
    edges = torch.arange(128, 256)[:, None] * 2 * (torch.arange(128) % 32 + 1) / 32
    found = {"normal": torch.randn(200, 160), "heavy": heavy, "edges": edges}
    return {name: x.bfloat16() for name, x in found.items()} | {"fp16": torch.randn(3, 40).half()}


def stored(operand):
    """Its bytes, and the scale of each value."""
    ones = torch.ones(operand.data.shape).to(operand.data.dtype).to("npu")
    return operand.data.cpu().view(torch.uint8), operand._replace(data=ones).values().cpu()


def quantize_all(switched_off):
    from npu_adapter import settings
    from npu_adapter.ops.fallback import fallbacks
    from npu_adapter.ops.fp8 import plain, recipes

    fp8.as_a5()
    settings.disabled_operators.update(switched_off)
    found, wanted = {}, recipes.Wanted()
    for name, x in inputs().items():
        x = x.to("npu")
        for dtype in (E4M3, E5M2):
            for recipe in (*STATELESS, "blockwise_weight"):
                found[name, dtype, recipe] = [
                    *map(stored, getattr(recipes, recipe)(dtype, x, wanted))
                ]
    x = inputs()["normal"].to("npu")
    for recipe in STATELESS:
        rows, columns = getattr(recipes, recipe)(E4M3, x, recipes.Wanted(counts=COUNTS))
        inner = recipes.in_whole_tiles(COUNTS) if recipe == "blockwise" else COUNTS
        spans = enumerate(zip(plain.spans(COUNTS), plain.spans(inner), strict=True))
        for group, (part, of_sum) in spans:
            if COUNTS[group]:
                down = [each[:, : COUNTS[group]] for each in stored(columns.inner(of_sum, group))]
                found[group, E4M3, recipe] = [stored(rows.rows(part, group)), down]
    return found, list(fallbacks), fp8.launched()


@pytest.mark.parametrize("route", ["kernels", "plain torch"])
def test_values_and_scales_are_torchaos(route):
    compared_with("torchao's quantisers")
    off = {name for name, _ in FAULTS} if route == "plain torch" else set()
    ((found, fallbacks, launched),) = on_npu(quantize_all, off, init=False)
    assert not fallbacks and len(launched) == (0 if off else 4)
    sources = inputs() | dict(enumerate(inputs()["normal"].split(COUNTS)))
    for (name, dtype, recipe), operands in found.items():
        for x, (data, scale) in zip((sources[name], sources[name].t()), operands, strict=True):
            kind, _, is_weight = recipe.partition("_")
            wanted = fp8.quantized(kind, x, dtype, bool(is_weight))
            assert torch.equal(data, wanted[0].contiguous().view(torch.uint8)), (name, recipe)
            assert torch.equal(scale, wanted[1]), (name, recipe)


def special_values():
    from npu_adapter.ops import guard
    from npu_adapter.ops.fp8 import matmuls, recipes

    fp8.as_a5()
    found, wanted = {}, recipes.Wanted()
    for recipe in STATELESS:
        quantize = functools.partial(getattr(recipes, recipe), E4M3)
        weight = quantize(torch.ones(4, 64, dtype=torch.bfloat16, device="npu"), wanted).rows
        for name, value in {"zero": 0, "tiny": 2e-38, "inf": torch.inf, "NaN": torch.nan}.items():
            x = torch.zeros(2, 64, dtype=torch.bfloat16)
            x[0, 0] = value
            guard.verdicts.clear()
            rows = quantize(x.to("npu"), wanted).rows
            found[recipe, name] = matmuls.product(rows, weight, torch.float32)[:, 0].tolist()
    return found


def test_zeros_stay_zeros_and_nan_is_not_lost():
    (found,) = on_npu(special_values, init=False)
    for recipe in STATELESS:
        assert found[recipe, "zero"] == [0, 0]
        assert found[recipe, "tiny"] == pytest.approx([2e-38, 0], rel=0.07, abs=0)
        assert found[recipe, "NaN"] == pytest.approx([torch.nan, 0], nan_ok=True)
        # With one scale for the tensor, TransformerEngine too takes 1 and saturates.
        first = 448 if recipe == "tensorwise" else torch.nan
        assert found[recipe, "inf"] == pytest.approx([first, 0], nan_ok=True)


def meet_faults():
    from npu_adapter.ops import guard

    fp8.as_a5()
    found = {}
    for (operator, name), (call, fault) in FAULTS.items():
        with guard.paused():
            right = CALLS[call]()
        with planted(operator, fault) as alarms:
            pairs = zip(CALLS[call](), right, strict=True)
            error = max(((x.float() - y).norm() / y.float().norm()).item() for x, y in pairs)
        found[operator, name] = [alarm.split()[2] for alarm in alarms], error
    return found


def test_a_planted_fault_is_caught_and_that_call_is_replaced():
    for (operator, name), (blamed, error) in on_npu(meet_faults)[0].items():
        assert set(blamed) == {operator} and error < 1e-3, (operator, name, blamed, error)


def on_an_older_cann():
    from npu_adapter.ops.fallback import fallbacks

    def lacking_groups(kernel, *args, **options):
        if options["group_list"] is not None:
            raise RuntimeError(
                "Current CANN version do not support this api: npu_grouped_quant_max"
            )
        return kernel(*args, **options)

    fp8.as_a5()
    right = CALLS["tensorwise experts"]()
    with planted("npu_quant_max", lacking_groups):
        return right, CALLS["tensorwise experts"](), [reason for _, reason in fallbacks]


def test_experts_are_rounded_in_plain_torch_where_cann_lacks_the_kernel():
    ((right, found, reasons),) = on_npu(on_an_older_cann, init=False)
    assert all(map(torch.equal, right, found))
    assert reasons == ["this CANN does not have it for experts"]
