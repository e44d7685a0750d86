"""The emulator's token permutation keeps the card's limits."""

import pytest
import torch

from tests.unit.emulator.operators.limits import assert_each_raises, ones


@pytest.mark.emulated
def test_input_outside_the_limits_raises():
    permute, unpermute = torch.ops.npu.npu_moe_token_permute, torch.ops.npu.npu_moe_token_unpermute
    tokens, experts = ones(4, 8, dtype=torch.bfloat16), ones(4, 1, dtype=torch.int64)
    by_map, routes = torch.ops.npu.npu_moe_token_permute_with_routing_map, ones(4, 2).bool()
    calls = {
        "does not support torch.int32": lambda: permute(tokens.int(), experts),
        "padded_mode": lambda: permute(tokens, experts, padded_mode=True),
        "at most 512": lambda: permute(tokens, experts.expand(4, 513)),
        "the tokens' dtype": lambda: by_map(tokens, routes, probs=ones(4, 2), num_out_tokens=8),
        "must go to 1 experts": lambda: by_map(tokens, routes),
        "bool or int8": lambda: by_map(tokens, routes.float(), num_out_tokens=8),
        "must be int32": lambda: unpermute(tokens, experts[:, 0]),
    }
    assert_each_raises(calls)


@pytest.mark.emulated
def test_dropped_rows_count_as_zeros_in_every_dtype():
    experts = torch.tensor([[2, 0], [1, 2], [0, 1]], device="npu")
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        tokens, probs = ones(3, 2, dtype=dtype).requires_grad_(), ones(3, 2).requires_grad_()
        rows, index = torch.ops.npu.npu_moe_token_permute(tokens, experts, num_out_tokens=4)
        restored = torch.ops.npu.npu_moe_token_unpermute(rows, index, probs)
        restored.sum().backward()
        assert (len(rows), restored.dtype) == (4, dtype)
        assert restored.tolist() == tokens.grad.tolist() == [[1, 1], [1, 1], [2, 2]]
        assert probs.grad.tolist() == [[0, 2], [2, 0], [2, 2]]


@pytest.mark.emulated
def test_a_routing_map_is_padded_to_a_capacity():
    routes = torch.tensor([[0, 1], [1, 1], [0, 1]], device="npu").bool()
    tokens, probs = ones(3, 1).cumsum(0).requires_grad_(), ones(3, 2).requires_grad_()
    rows, row_probs, index = torch.ops.npu.npu_moe_token_permute_with_routing_map(
        tokens, routes, probs=probs, num_out_tokens=5, drop_and_pad=True
    )
    (rows.flatten() * row_probs).sum().backward()
    assert index.tolist() == [1, 0, 0, 1]
    assert (tokens.grad.tolist(), probs.grad.tolist()) == (
        [[2], [2], [0]],
        [[1, 1], [2, 2], [0, 0]],
    )
