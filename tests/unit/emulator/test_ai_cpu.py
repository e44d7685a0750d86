"""Each case lies on one side of a threshold in CANN's source, which emulator/ai_cpu.py names."""

import os

import pytest
import torch

from tests.support.kernels import needs_emulator
from tests.support.ranks import on_npu

BF16, BOOL, LONG = torch.bfloat16, torch.bool, torch.int64


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="npu")


def scatter(dtype, shape, dim=1, value=True, **options):
    index = zeros(*shape[:dim], 1, *shape[dim + 1 :], dtype=LONG)
    source = value if value is not None else zeros(*index.shape, dtype=dtype)
    zeros(*shape, dtype=dtype).scatter(dim, index, source, **options)


def gather(dtype, rows, width):
    zeros(rows, width, dtype=dtype).gather(1, places(rows, 1))


def write(dtype, shape, *indices):
    zeros(*shape, dtype=dtype)[indices] = zeros(dtype=dtype)


def places(*shape):
    return zeros(*shape, dtype=LONG)


def first(count):
    return torch.arange(300, device="npu") < count


#: By case: the call, and its launches on the AI CPU of A2 and A3, and of A5.
CASES = {
    "flip fp16": (lambda: zeros(4, dtype=torch.float16).flip(0), 0, 0),
    "flip bf16": (lambda: zeros(4, dtype=BF16).flip(0), 1, 0),
    "flip bool": (lambda: zeros(4, dtype=BOOL).flip(0), 1, 0),
    "flip nothing": (lambda: zeros(0, dtype=BOOL).flip(0), 0, 0),
    "fill int32": (lambda: zeros(300, dtype=torch.int32).masked_fill(first(1), 1), 0, 0),
    "fill int64": (lambda: places(300).masked_fill(first(1), 1), 1, 0),
    "fill uint8": (lambda: zeros(300, dtype=torch.uint8).masked_fill_(first(1), 1), 1, 1),
    "scatter 48 rows of bool": (lambda: scatter(BOOL, (48, 39999)), 0, 0),
    "scatter 47 rows of bool": (lambda: scatter(BOOL, (47, 8)), 1, 0),
    "scatter long rows of bool": (lambda: scatter(BOOL, (48, 40000), value=None), 1, 0),
    "scatter long rows of uint8": (lambda: scatter(torch.uint8, (2, 262144), value=None), 0, 0),
    "scatter 50 turns of bf16": (lambda: scatter(BF16, (1, 819200)), 0, 0),
    "scatter 51 turns of bf16": (lambda: scatter(BF16, (1, 819201)), 1, 0),
    "scatter down columns": (lambda: scatter(BF16, (8, 8), dim=0), 0, 0),
    "scatter int64": (lambda: scatter(LONG, (64, 8)), 1, 0),
    "scatter a product": (lambda: scatter(BF16, (64, 8), reduce="multiply"), 1, 0),
    "scatter_add int64": (lambda: places(4).scatter_add_(0, places(4), places(4)), 1, 0),
    "index_copy bool": (lambda: first(1).index_copy_(0, places(300), first(2)), 1, 1),
    "index_copy int64": (lambda: places(4).index_copy_(0, places(1), places(1)), 0, 0),
    "gather bool": (lambda: first(1).gather(0, places(2)), 1, 0),
    "gather long rows of bf16": (lambda: gather(BF16, 2001, 8192), 0, 0),
    "gather long rows of int16": (lambda: gather(torch.int16, 2001, 8192), 1, 0),
    "gather fewer rows of int16": (lambda: gather(torch.int16, 2000, 8192), 0, 0),
    "gather short rows of int16": (lambda: gather(torch.int16, 2001, 4096), 0, 0),
    "index alike": (lambda: zeros(4, 4)[places(2), places(2)], 0, 0),
    "index broadcast": (lambda: zeros(4, 4)[places(2, 1), places(2)], 1, 1),
    "index with a gap": (lambda: zeros(4, 4, 4)[places(2), :, places(2)], 1, 0),
    "write bf16": (lambda: write(BF16, (4, 4), places(300), places(300)), 0, 0),
    "write broadcast": (lambda: write(BF16, (4, 4), places(2, 1), places(2)), 1, 0),
    "write 100 of int64": (lambda: write(LONG, (300,), first(100)), 0, 0),
    "write 101 of int64": (lambda: write(LONG, (300,), first(101)), 1, 0),
    "write a row of 70": (lambda: write(LONG, (4, 70), places(1)), 0, 0),
    "write a row of 71": (lambda: write(LONG, (4, 71), places(1)), 1, 0),
    "cumsum of int32": (lambda: first(1).int().cumsum(0), 1, 0),
    "cumsum in int32": (lambda: places(4).cumsum(0, dtype=torch.int32), 0, 0),
    "sum in float64": (lambda: zeros(4).sum(dtype=torch.float64), 1, 1),
    "int16 times a float": (lambda: zeros(4, dtype=torch.int16) * 0.5, 0, 0),
    "sort int64": (lambda: places(4).sort(), 1, 0),
    "cummax": (lambda: zeros(4).cummax(0), 1, 1),
    "searchsorted": (lambda: torch.searchsorted(zeros(4), 1.0), 1, 1),
}


def counts(chip, shapes_alone):
    from npu_adapter import emulator
    from npu_adapter.emulator import shapes

    os.environ["NPU_ADAPTER_CHIP"] = chip
    if shapes_alone:
        shapes.start()
    found = {}
    for name, (call, *_) in CASES.items():
        emulator.reset_usage()
        call()
        found[name] = emulator.usage().ai_cpu.total()
    return found


@needs_emulator
@pytest.mark.parametrize("shapes_alone", [False, True])
@pytest.mark.parametrize(("chip", "column"), [("A2", 1), ("A3", 1), ("A5", 2)])
def test_launches_are_counted_where_cann_leaves_the_ai_core(chip, column, shapes_alone):
    expected = {name: case[column] for name, case in CASES.items()}
    assert on_npu(counts, chip, shapes_alone, init=False) == [expected]
