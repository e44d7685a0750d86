"""The emulator's grouped matmul has the card's forms, and keeps its limits."""

import pytest
import torch

from tests.unit.emulator.operators.limits import assert_each_raises, ones


@pytest.mark.emulated
def test_input_outside_the_limits_raises():
    def multiply(weights, ends=(2, 4), dtype=torch.int64, x=None, **options):
        group_list = torch.tensor(ends, dtype=dtype, device="npu")
        options = {"group_list": group_list, "split_item": 3, "group_type": 0, **options}
        return torch.ops.npu.npu_grouped_matmul(
            [ones(4, 8) if x is None else x], weights, **options
        )

    stacked = [ones(2, 8, 8)]
    calls = {
        "must be int64": lambda: multiply(stacked, dtype=torch.int32),
        "covers 3 of 4": lambda: multiply(stacked, (2, 3)),
        "transposed only for": lambda: multiply(stacked, x=ones(8, 4).mT),
        "at most 128": lambda: multiply([ones(8, 8)] * 129),
        "manual passing group_type": lambda: multiply(stacked, group_type=None),
        "split_item is 2 or 3": lambda: multiply([ones(8, 8)] * 2, split_item=0),
        "must be torch.float32": lambda: multiply(stacked, bias=[ones(2, 8).half()]),
        "output_dtype": lambda: multiply(stacked, output_dtype=torch.float16),
    }
    assert_each_raises(calls)


@pytest.mark.emulated
def test_every_form_gives_the_same_products():
    multiply = torch.ops.npu.npu_grouped_matmul
    shapes = (5, 4), (3, 4, 2), (3, 2)
    x, weights, biases = (torch.randint(-9, 9, shape, device="npu").half() for shape in shapes)
    xs, ends = list(x.split([2, 0, 3])), torch.tensor([2, 2, 5], device="npu")
    expected = [rows @ w + b for rows, w, b in zip(xs, weights, biases, strict=True)]
    lists = {"weight": list(weights), "bias": list(biases)}
    rows = {"split_item": 3, "group_type": 0}
    for apart in (
        multiply(xs, **lists, group_type=-1),
        multiply([x], **lists, group_list=[2, 2, 5]),
    ):
        torch.testing.assert_close(apart, expected)
    for joined in (
        multiply(xs, **lists, **rows),
        multiply([x], **lists, group_list=[2, 2, 5], split_item=2),
        multiply([x], **lists, group_list=ends, group_list_type=None, **rows),
        multiply([x], [weights], bias=[biases], group_list=ends, **rows),
        multiply([x], **lists, group_list=ends.new_tensor([2, 0, 3]), group_list_type=1, **rows),
    ):
        torch.testing.assert_close(joined, [torch.cat(expected)])
    (for_weights,) = multiply([x.mT], [x], group_list=ends, split_item=3, group_type=2)
    torch.testing.assert_close(for_weights, torch.stack([part.mT @ part for part in xs]))
    assert not for_weights[1].any()
