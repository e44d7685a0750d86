"""On shapes alone, each operator takes the last size that its page allows, and not the next."""

import os
import re

import pytest
import torch

from tests.support.errors import error_of

npu = torch.ops.npu
ALL, OLDER = "A2 A3 A5", "A2 A3"


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def add(groups=1, height=8, width=8, is_flat=False):
    total = meta(groups, height, width, dtype=torch.float32)
    operands = meta(4, height), meta(4, width), meta(groups, dtype=torch.int64)
    npu.npu_grouped_matmul_add_(total.flatten(0, 1) if is_flat else total, *operands)


def multiply(weights, dtype=torch.bfloat16):
    groups = len(weights[0] if weights[0].dim() == 3 else weights)
    npu.npu_grouped_matmul(
        [meta(4, 8, dtype=dtype)],
        [weight.to(dtype) for weight in weights],
        group_list=meta(groups, dtype=torch.int64),
        split_item=3,
        group_type=0,
    )


def attend(length=4, batch=1, heads=1, width=8, dtype=torch.bfloat16, **options):
    x = meta(length, batch, heads * width, dtype=dtype)
    npu.npu_fusion_attention(x, x, x, heads, "SBH", **options)


def packed(sequences):
    x, ends = meta(sequences, 1, 8), list(range(1, sequences + 1))
    npu.npu_fusion_attention(x, x, x, 1, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends)


def packed_backward(value_width):
    x, v, rows = meta(4, 1, 16), meta(4, 1, value_width), meta(4, 1, 8, dtype=torch.float32)
    saved = {"softmax_max": rows, "softmax_sum": rows, "attention_in": v}
    ends = {"actual_seq_qlen": [4], "actual_seq_kvlen": [4]}
    sink = meta(1, dtype=torch.float32)
    npu.npu_fusion_attention_grad(x, x, v, v, 1, "TND", sink=sink, **saved, **ends)


def decode(batch=1, keys=4, heads=1, groups=1, width=16):
    query, cache = meta(batch, 1, heads * width), meta(batch, keys, groups * width)
    npu.npu_fused_infer_attention_score(
        query, cache, cache, num_heads=heads, num_key_value_heads=groups
    )


def paged(blocks):
    cache, table = meta(2, 16, 16), meta(1, 4, dtype=torch.int32)
    options = {"block_table": table, "block_size": 16, "actual_seq_lengths_kv": [16 * blocks]}
    npu.npu_fused_infer_attention_score(meta(1, 1, 16), cache, cache, **options)


def rotate(x, angles, mode="half"):
    npu.npu_rotary_mul(meta(*x), meta(*angles), meta(*angles), mode)


def softmax(queries=32, keys=32, mask_rows=None):
    mask = meta(1, 1, mask_rows or queries, keys, dtype=torch.bool)
    npu.npu_scaled_masked_softmax(meta(1, 1, queries, keys), mask)


def permute(tokens, k):
    npu.npu_moe_token_permute(meta(tokens, 8), meta(tokens, k, dtype=torch.int32))


def unpermute(tokens, k):
    slots = meta(tokens * k, dtype=torch.int32)
    npu.npu_moe_token_unpermute(meta(tokens * k, 8), slots, meta(tokens, k))


def by_map(tokens, k):
    routes = meta(tokens, 512, dtype=torch.bool)
    npu.npu_moe_token_permute_with_routing_map(meta(tokens, 8), routes, num_out_tokens=tokens * k)


def gather(rows=2, inner=256, ranks=2):
    npu.npu_all_gather_base_mm(meta(rows, inner), meta(inner, 8), "group", ranks)


def scatter(rows):
    npu.npu_mm_reduce_scatter_base(meta(rows, 256), meta(256, 2**14), "group", 2)


def merge(heads=1, width=64):
    block = meta(4, heads, width), *[meta(4, heads, 8).float()] * 2
    bounds = meta(2, dtype=torch.int64)
    npu.npu_ring_attention_update(*block, *block, actual_seq_qlen=bounds, input_layout="TND")


def select(heads=8, count=8, dtype=torch.bfloat16):
    operands = meta(1, 4, heads, 128), meta(1, 4, 1, 128), meta(1, 4, heads, dtype=dtype)
    npu.npu_lightning_indexer(*operands, sparse_count=count)


def sparse(then=None, rows=4, keys=2**14, heads=32, count=1024, batch=1):
    query, key = meta(batch, rows, heads, 512), meta(batch, keys, 1, 512)
    indices, sums = meta(batch, rows, 1, count).int(), meta(batch, 1, rows, heads).float()
    ropes = {"query_rope": meta(*query.shape[:3], 64), "key_rope": meta(*key.shape[:3], 64)}
    indexer = meta(batch, rows, 8, 128), meta(batch, keys, 1, 128), meta(batch, rows, 8)
    if then == "grad":
        saved = query, query, sums, sums
        npu.npu_sparse_flash_attention_grad(query, key, key, indices, *saved, 1, 1, **ropes)
    elif then == "loss":
        operands = query, key, *indexer, indices, sums, sums
        npu.npu_sparse_lightning_indexer_grad_kl_loss(*operands, 1, **ropes)
    elif then == "lse":
        npu.npu_dense_lightning_indexer_softmax_lse(*indexer)
    else:
        npu.npu_sparse_flash_attention(query, key, key, indices, 1, attention_mode=2, **ropes)


SINK, ONE = meta(1, dtype=torch.float32), meta(8, 8)
# The chips that have the limit, a call, the last value that it allows, and the next.
BOUNDARIES = {
    "add: height": (OLDER, lambda n: add(height=n), 65535, 65536),
    "add: width": (OLDER, lambda n: add(width=n), 65535, 65536),
    "add: groups": (ALL, add, 1024, 1025),
    "add: a 2-D total": ("A5", lambda is_flat: add(is_flat=is_flat), False, True),
    "matmul: width": (OLDER, lambda n: multiply([meta(2, 8, n)]), 65535, 65536),
    "matmul: groups": (ALL, lambda n: multiply([meta(n, 8, 8)]), 1024, 1025),
    "matmul: list": (ALL, lambda n: multiply([ONE] * n), 128, 129),
    "matmul: transposes": (ALL, lambda other: multiply([ONE, other]), ONE, ONE.mT),
    "matmul: fp32 list": (OLDER, lambda t: multiply([ONE] * 2, t), torch.float16, torch.float32),
    "attention: length": (ALL, attend, 2**20, 2**20 + 1),
    "attention: batch": (ALL, lambda n: attend(batch=n), 2**21, 2**21 + 1),
    "attention: heads": (ALL, lambda n: attend(heads=n), 256, 257),
    "attention: width": (ALL, lambda n: attend(width=n), 768, 769),
    "attention: sequences": (ALL, packed, 1024, 1025),
    "attention: sink": ("A5", lambda t: attend(dtype=t, sink=SINK), torch.float16, torch.float32),
    "attention: packed sink": (OLDER, packed_backward, 16, 8),
    "merge: heads": (OLDER, merge, 256, 257),
    "merge: width": (OLDER, lambda n: merge(width=n), 64, 96),
    "decode: batch": (ALL, decode, 65536, 65537),
    "decode: keys": (ALL, lambda n: decode(keys=n), 262144, 262145),
    "decode: heads": (OLDER, lambda n: decode(heads=n, groups=n), 256, 257),
    "decode: shared heads": (OLDER, lambda n: decode(heads=n), 64, 65),
    "decode: width": (ALL, lambda n: decode(width=n), 512, 528),
    "decode: blocks": (ALL, paged, 2, 3),
    "indexer: heads": (ALL, select, 64, 65),
    "indexer: few heads": ("A5", select, 8, 4),
    "indexer: top-k": (ALL, lambda n: select(count=n), 2048, 2049),
    "indexer: weights": ("A5", lambda t: select(dtype=t), torch.bfloat16, torch.float32),
    "sparse: heads": (OLDER, lambda n: sparse(heads=n), 64, 96),
    "sparse backward: top-k": (ALL, lambda n: sparse("grad", count=n), 1024, 512),
    "sparse backward: keys": (ALL, lambda n: sparse("grad", keys=n), 2**17, 2**17 + 1),
    "sparse backward: batch": (ALL, lambda n: sparse("grad", batch=n), 256, 257),
    "sparse loss: queries": (OLDER, lambda n: sparse("loss", rows=n), 8192, 8193),
    "sparse loss: heads": (ALL, lambda n: sparse("loss", heads=n), 32, 16),
    "dense loss: keys": (ALL, lambda n: sparse("lse", keys=n), 2**17, 2**17 + 1),
    "rope: width": (OLDER, lambda n: rotate((4, 1, 2, n), (4, 1, 1, n)), 894, 896),
    "rope: heads": (OLDER, lambda n: rotate((4, 2, n, 8), (4, 1, 1, 8)), 999, 1000),
    "rope: pairs": (OLDER, lambda n: rotate((4, 2, n, 8), (4, 1, 1, 8), "interleave"), 499, 500),
    "rope: short BNSD": (OLDER, lambda n: rotate((2, n, 2, 32), (1, 1, 2, 32)), 8, 9),
    "softmax: keys": (ALL, lambda n: softmax(keys=n), 4096, 4128),
    "softmax: queries": (OLDER, softmax, 4096, 4128),
    "softmax: mask": ("A5", lambda n: softmax(mask_rows=n), 32, 1),
    "permute: experts": (OLDER, lambda k: permute(2, k), 512, 513),
    "permute: slots": (ALL, lambda n: permute(n, 1), 2**24 - 2, 2**24 - 1),
    "unpermute: experts": (OLDER, lambda k: unpermute(2, k), 512, 513),
    "unpermute: empty": ("A5", lambda n: unpermute(n, 2), 1, 0),
    "map: experts": (ALL, lambda k: by_map(2, k), 511, 512),
    "map: slots": (ALL, lambda n: by_map(n, 1), 2**24 - 2, 2**24 - 1),
    "gather: inner": (ALL, lambda n: gather(inner=n), 65534, 65535),
    "gather: 16 ranks": ("A2", lambda n: gather(ranks=n), 8, 16),
    "gather: 64 ranks": (OLDER, lambda n: gather(ranks=n), 8, 64),
    "gather: bytes": ("A5", gather, 63 << 18, (63 << 18) + 1),
    "scatter: bytes": ("A3 A5", scatter, 2**17, 2**17 + 2),
    "gelu: dimensions": (ALL, lambda n: npu.npu_gelu(meta(*[2] * n)), 8, 9),
    "swiglu: dimensions": (ALL, lambda n: npu.npu_swiglu(meta(*[2] * n)), 8, 9),
    "norm: dimensions": (ALL, lambda n: npu.npu_rms_norm(meta(*[2] * n), meta(2)), 8, 9),
}


@pytest.mark.emulated
def test_each_chip_has_its_limits_and_names_their_source():
    names = set()
    for chip in ALL.split():
        os.environ["NPU_ADAPTER_CHIP"] = chip
        names.add(torch.npu.get_device_name())
        for name, (chips, call, last, beyond) in BOUNDARIES.items():
            assert error_of(call, last) is None, (chip, name, error_of(call, last))
            error = error_of(call, beyond)
            if chip in chips:
                source = rf"on an {chip}: .* \(\w+/[\w-]+@[0-9a-f]{{7}}, \S+\)$"
                assert re.search(source, error or ""), (chip, name, error)
            else:
                assert error is None, (chip, name, error)
    assert names == {"Ascend910B1", "Ascend910_9391", "Ascend950PR_9599"}
