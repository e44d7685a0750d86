"""The limits of the A5's FP8 operators. tests/unit/test_fp8_ops.py has their numbers."""

import os

import pytest
import torch

from tests.unit.emulator.operators.limits import assert_each_raises, ones

E4M3, BF16, E8M0 = torch.float8_e4m3fn, torch.bfloat16, 293


@pytest.mark.emulated
def test_the_operators_need_an_a5_and_keep_their_limits():
    npu, x = torch.ops.npu, ones(128, 128, dtype=BF16)
    os.environ["NPU_ADAPTER_CHIP"] = "A3"
    assert_each_raises({"only an A5": lambda: npu.npu_dynamic_mx_quant(x, dst_type=E4M3)})
    os.environ["NPU_ADAPTER_CHIP"] = "A5"
    rows, by_row, columns, by_column = npu.npu_dynamic_mx_quant_with_dual_axis(x, dst_type=E4M3)

    def multiply(scale=by_column, **changes):
        mx = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "group_sizes": [1, 1, 32]}
        options = {"pertoken_scale": by_row, "output_dtype": BF16, **mx, **changes}
        return npu.npu_quant_matmul(rows, columns, scale, **options)

    def ends(*numbers, dtype=torch.int64):
        return torch.tensor(numbers, dtype=dtype, device="npu")

    assert multiply().eq(128).all()
    assert_each_raises(
        {
            "gives only FP8": lambda: npu.npu_dynamic_mx_quant(x),
            "multiple of 32": lambda: npu.npu_dynamic_mx_quant(x, dst_type=E4M3, block_size=48),
            "only with rint": lambda: npu.npu_quant_max(x, ones(1), round_mode="floor"),
            "x cannot be": lambda: npu.npu_dynamic_mx_quant_with_dual_axis(x.float()),
            "must be int32": lambda: npu.npu_grouped_dynamic_mx_quant(x, ends(128)),
            "ends at x's rows": lambda: npu.npu_grouped_dynamic_mx_quant(
                x, ends(64, dtype=torch.int32)
            ),
            "must increase": lambda: npu.npu_quant_max(x, ones(2), group_list=ends(0, 128)),
            "at most 384": lambda: npu.npu_quant_max(x, ones(385), group_list=ends(*range(385))),
            "are float8_e8m0fnu": lambda: multiply(scale_dtype=None),
            "shape must be": lambda: multiply(by_row),
            "transposed alike": lambda: multiply(by_row.transpose(0, 1)),
            "output_dtype must be": lambda: multiply(output_dtype=None),
            "only x1 is transposed": lambda: npu.npu_add_quant_matmul_(
                ones(128, 128), rows, columns, by_column, x1_scale=by_row
            ),
        }
    )


@pytest.mark.emulated
def test_the_default_rule_for_scales_clips_and_the_other_does_not():
    os.environ["NPU_ADAPTER_CHIP"] = "A5"
    x = ones(1, 32, dtype=BF16) * 500
    found = [torch.ops.npu.npu_dynamic_mx_quant(x, dst_type=E4M3, scale_alg=n) for n in (0, 1)]
    values = [(y.float()[0, 0].item(), scale.flatten().tolist()) for y, scale in found]
    assert values == [(448, [127, 0]), (256, [128, 0])]
