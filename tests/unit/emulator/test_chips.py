"""Where an A5 differs from an A2 and an A3, beyond the limits of single operators."""

import os

import pytest
import torch

from tests.support.errors import error_of


def chips():
    for chip in ("A2", "A3", "A5"):
        os.environ["NPU_ADAPTER_CHIP"] = chip
        yield chip == "A5"


@pytest.mark.emulated
def test_only_an_a5_casts_to_and_from_fp8_but_all_chips_hold_its_bytes():
    on_host = torch.tensor([1.0, -448.0]).to(torch.float8_e4m3fn)
    for is_a5 in chips():
        x = on_host.to("npu")
        assert x.clone().cpu().float().tolist() == [1, -448]
        errors = error_of(x.float), error_of(torch.ones(2, device="npu").to, torch.float8_e5m2)
        assert all(error is None if is_a5 else "only an A5 casts" in error for error in errors)


@pytest.mark.emulated
def test_an_a5_moves_its_generator_by_the_size_of_a_draw():
    def step(draw, size):
        torch.npu.manual_seed(1)
        draw(torch.ones(size, device="npu"))
        return torch.npu.default_generators[0].get_offset()

    at_once = 624 * 256 * 4
    counted = torch.Tensor.normal_, torch.Tensor.uniform_, torch.nn.functional.dropout
    for is_a5 in chips():
        for draw in counted:
            steps = [step(draw, size) for size in (1, at_once, at_once + 1)]
            assert steps == ([4, 4, 8] if is_a5 else [12, 12, 12])
        assert step(torch.Tensor.bernoulli_, 1) == 12


@pytest.mark.emulated
def test_an_a5_has_the_exact_gelu_and_more_memory():
    x = torch.linspace(-4, 4, 64)
    for is_a5 in chips():
        wanted = torch.nn.functional.gelu(x, approximate="none" if is_a5 else "tanh")
        assert torch.equal(torch.nn.functional.gelu(x.to("npu")).cpu(), wanted)
        assert torch.npu.mem_get_info()[1] == (128 if is_a5 else 64) << 30
