"""A collective counts as overlapped only if a matmul that need not wait for it is launched."""

import pytest
import torch
import torch.distributed as dist

from npu_adapter import emulator


@pytest.mark.emulated(world=2)
def test_what_counts_as_under_a_matmul():
    data, x = torch.ones(8, device="npu"), torch.ones(4, 4, device="npu")
    side = torch.npu.Stream()

    def start():
        return dist.all_reduce(data.clone(), async_op=True)

    def on_the_side():
        with torch.npu.stream(side):
            dist.all_reduce(data)

    def read_on_the_side():
        with torch.npu.stream(side):
            data.sum().item()

    def main_waits():
        torch.npu.current_stream().wait_stream(side)

    def matmul():
        return x @ x

    def matmul_on_the_side():
        with torch.npu.stream(side):
            matmul()

    works = []
    begin, wait = lambda: works.append(start()), lambda: works[-1].wait()
    cases = [
        (1, begin, matmul, wait),
        (2, begin, begin, matmul, matmul, wait),
        (0, matmul, begin, wait, matmul),
        (0, begin, lambda: x + x, wait),
        (0, begin, begin, wait, matmul),
        (0, lambda: dist.all_reduce(data), matmul),
        (0, begin, torch.npu.synchronize, matmul),
        (1, on_the_side, matmul, main_waits),
        (0, on_the_side, main_waits, matmul),
        (1, begin, wait, matmul_on_the_side),
        (0, begin, wait, lambda: side.wait_stream(torch.npu.current_stream()), matmul_on_the_side),
        (0, on_the_side, matmul_on_the_side, main_waits),
        (0, on_the_side, side.synchronize, matmul),
        (0, on_the_side, lambda: side.record_event().synchronize(), matmul),
        (0, on_the_side, read_on_the_side, matmul),
    ]
    for number, (calls, *steps) in enumerate(cases):
        emulator.reset_usage()
        for step in steps:
            step()
        wanted = {"all_reduce": (calls, 32 * calls)} if calls else {}
        assert emulator.usage().overlapped == wanted, number
