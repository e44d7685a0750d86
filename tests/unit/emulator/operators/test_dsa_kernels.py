"""The emulator's sparse attention keeps the card's limits, and gives both layouts one meaning."""

import pytest
import torch

from tests.unit.emulator.operators.limits import assert_each_raises, ones

BF16 = torch.bfloat16


def attend(indices=(0, -1), width=512, dtype=BF16, **options):
    query, key = ones(1, 1, 2, width, dtype=dtype), ones(1, 3, 1, width, dtype=dtype)
    ropes = {
        "query_rope": ones(1, 1, 2, 64, dtype=dtype),
        "key_rope": ones(1, 3, 1, 64, dtype=dtype),
    }
    chosen = torch.tensor(indices, dtype=torch.int32).view(1, 1, 1, -1).to("npu")
    options = {"attention_mode": 2, **ropes, **options}
    torch.ops.npu.npu_sparse_flash_attention(query, key, key, chosen, 1, **options)


@pytest.mark.emulated
def test_input_outside_the_limits_raises():
    attend()
    calls = {
        "attention_mode must be 2": lambda: attend(attention_mode=0),
        "valid indices must come first": lambda: attend((-1, 0)),
        "beyond its sequence": lambda: attend((0, 3)),
        "key heads of size 512": lambda: attend(width=128),
        "all be bfloat16": lambda: attend(dtype=torch.float32),
        "contiguous": lambda: attend(query_rope=ones(1, 1, 2, 128, dtype=BF16)[..., :64]),
    }
    assert_each_raises(calls)


@pytest.mark.emulated
def test_indices_count_within_a_sequence_in_either_layout():
    query, weights = ones(2, 3, 8, 128, dtype=BF16), ones(2, 3, 8, dtype=BF16)
    key = torch.tensor([[1, 3, 2], [3, 1, 2]]).to("npu", BF16)[..., None, None].repeat(1, 1, 1, 128)
    wanted = [[0, -1], [1, 0], [1, 2], [0, -1], [0, 1], [0, 2]]
    select, ends = torch.ops.npu.npu_lightning_indexer, torch.tensor([3, 6]).int().to("npu")
    assert select(query, key, weights, sparse_count=2)[0].view(6, 2).tolist() == wanted
    packed = {"layout_query": "TND", "layout_key": "TND", "sparse_count": 2}
    packed |= {"actual_seq_lengths_query": ends, "actual_seq_lengths_key": ends}
    tensors = (x.flatten(0, 1) for x in (query, key, weights))
    assert select(*tensors, **packed)[0].view(6, 2).tolist() == wanted


def backward(first):
    """For two queries, which see two and three keys."""
    query, key = ones(1, 2, 2, 512, dtype=BF16), ones(1, 3, 1, 512, dtype=BF16)
    ropes = ones(1, 2, 2, 64, dtype=BF16), ones(1, 3, 1, 64, dtype=BF16)
    chosen, softmax = torch.full((1, 2, 1, 1024), -1, dtype=torch.int32), ones(1, 1, 2, 2).float()
    chosen[0, :, 0, :3] = torch.tensor([first, [2, 0, 1]])
    operands = query, key, key, chosen.to("npu"), query, query, softmax, softmax
    torch.ops.npu.npu_sparse_flash_attention_grad(*operands, 0.001, 1, *ropes)


@pytest.mark.emulated
def test_the_backward_takes_no_row_that_leaves_a_place_empty_or_names_a_later_key():
    backward([1, 0, -1])
    for first in ([1, -1, -1], [2, 0, -1]):
        assert_each_raises({"visible keys first": lambda first=first: backward(first)})
