"""The emulator's inference attention keeps the card's limits, and masks as the vendor documents."""

import pytest
import torch

from tests.unit.emulator.operators.limits import assert_each_raises, ones


def decode(heads=2, width=16, block=16, queries=1, dtype=torch.float16, table=(0, 1), **more):
    cache = ones(2, block, width, dtype=dtype)
    arguments = {
        "block_table": torch.tensor([table], dtype=torch.int32, device="npu"),
        "block_size": block,
        "actual_seq_lengths_kv": [block + 1],
        "num_heads": heads,
        "num_key_value_heads": 1,
    }
    query = ones(1, queries, heads * width, dtype=dtype)
    return torch.ops.npu.npu_fused_infer_attention_score(query, cache, cache, **arguments | more)


@pytest.mark.emulated
def test_input_outside_the_limits_raises():
    assert [x.shape for x in decode(table=(1, 0, -1))] == [(1, 1, 32), (0,)]
    calls = {
        "all be float16": lambda: decode(dtype=torch.float32),
        "multiple of 16": lambda: decode(width=24),
        "may share a key head": lambda: decode(heads=128),
        "block_size must be 16n": lambda: decode(block=1024),
        "block_size must be 128n": lambda: decode(queries=2),
        "needs actual_seq_lengths_kv": lambda: decode(actual_seq_lengths_kv=None),
        "a length is outside": lambda: decode(actual_seq_lengths_kv=[33]),
        "outside the cache": lambda: decode(table=(0, -1)),
        "fewer blocks": lambda: decode(table=(0, 1, 0), actual_seq_lengths_kv=[33]),
    }
    assert_each_raises(calls)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("mode", "band", "diagonal"),
    [(0, {}, 1), (2, {}, 1), (3, {}, 3), (4, {"pre_tokens": 9, "next_tokens": 1}, 4)],
)
def test_the_modes_align_the_mask_as_documented(mode, band, diagonal):
    query, key, value = (torch.randn(1, 2, n, 16).half() for n in (3, 5, 5))
    shape = (3, 5) if mode == 0 else (2048, 2048)
    got, _ = torch.ops.npu.npu_fused_infer_attention_score(
        *(x.to("npu") for x in (query, key, value)),
        atten_mask=ones(*shape, dtype=torch.bool).triu(1),
        num_heads=2,
        scale=0.25,
        input_layout="BNSD",
        sparse_mode=mode,
        **band,
    )
    seen = ~torch.ones(3, 5, dtype=torch.bool).triu(diagonal)
    wanted = torch.nn.functional.scaled_dot_product_attention(query, key, value, seen)
    torch.testing.assert_close(got.cpu(), wanted, atol=3e-3, rtol=0)
