"""What a run on shapes alone takes each launch to cost."""

import pytest
import torch

from tests.support.kernels import needs_emulator
from tests.support.ranks import on_npu

ROWS, VOCABULARY = 4096, 32768


def costs():
    import torch_npu

    from npu_adapter.emulator import shapes
    from npu_adapter.ops.cross_entropy import cross_entropy

    launched = []
    shapes.start(on_launch=launched.append)

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="npu")

    def total(field):
        found = sum(getattr(work, field) for work in launched)
        launched.clear()
        return found

    found = {}
    logits = empty(ROWS, VOCABULARY).requires_grad_()
    torch.autograd.grad(cross_entropy(logits, empty(ROWS, dtype=torch.long), None).sum(), logits)
    found["loss"] = total("bytes")

    query, cache = empty(2, 1, 8 * 128), empty(16, 128, 2 * 128)
    heads = {"num_heads": 8, "num_key_value_heads": 2}
    table = {"block_table": empty(2, 8, dtype=torch.int32), "block_size": 128}
    torch_npu.npu_fused_infer_attention_score(
        query, cache, cache, actual_seq_lengths_kv=[1000, 24], **heads, **table
    )
    found["decode"] = total("flops")

    packed, ends = empty(768, 8, 128), [256, 768]
    causal = {"atten_mask": empty(2048, 2048, dtype=torch.bool), "sparse_mode": 3}
    lengths = {"actual_seq_lengths": ends, "actual_seq_lengths_kv": ends}
    torch_npu.npu_fused_infer_attention_score(
        packed, packed, packed, num_heads=8, input_layout="TND", **causal, **lengths
    )
    found["prefill"] = total("flops")
    torch_npu.npu_fusion_attention(
        packed, packed, packed, 8, "TND", actual_seq_qlen=ends, actual_seq_kvlen=ends, **causal
    )
    found["training"] = total("flops")
    return found


@needs_emulator
def test_attention_costs_the_keys_that_it_sees_and_the_loss_its_measured_bytes():
    (found,) = on_npu(costs, init=False)
    each_pair = 2 * 2 * 8 * 128
    assert found["decode"] == each_pair * 1024
    causal = each_pair * (256**2 + 512**2) / 2
    assert [found["prefill"], found["training"]] == pytest.approx([causal, causal])
    assert found["loss"] / (ROWS * VOCABULARY) == pytest.approx(20, abs=0.5)


def passes_over_a_matrix():
    """Each operator's time, in reads of a bf16 matrix, or in its bf16 products with itself."""
    from npu_adapter.emulator import shapes

    launched = []
    shapes.start(on_launch=launched.append)
    half = torch.empty(ROWS, ROWS, dtype=torch.bfloat16, device="npu")
    wide = half.float()
    strided = torch.empty(ROWS, 2 * ROWS, dtype=torch.bfloat16, device="npu")[:, :ROWS]
    integers = torch.arange(8, device="npu")

    def cost(operator, unit=half.nbytes / 1.4e12):
        launched.clear()
        operator()
        return round(sum(work.seconds for work in launched) / unit, 2)

    product = 2 * ROWS**3 / 315e12
    assert (integers % 3).tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    return {
        "same dtypes": cost(lambda: half * half),
        "narrowed product": cost(lambda: half.mul_(wide)),
        "widened operand": cost(lambda: half - wide),
        "strided operand": cost(lambda: strided * half),
        "strided cast": cost(lambda: wide.copy_(strided)),
        "wide sum": cost(lambda: half.sum(0, dtype=torch.float32)),
        "matmul": cost(lambda: half @ half.t(), product),
        "fp32 matmul": cost(lambda: wide @ wide, product),
        "thin matmul": cost(lambda: half[:1] @ half),
    }


@needs_emulator
def test_a_launch_is_charged_canns_casts_and_copies_and_its_dtypes_rate():
    assert on_npu(passes_over_a_matrix, init=False)[0] == {
        "same dtypes": 3,
        "narrowed product": 4 + 4 + 4,
        "widened operand": 5 + 4,
        "strided operand": 3 + 2,
        "strided cast": 3 + 2,
        "wide sum": 1 + 4,
        "matmul": 1,
        "fp32 matmul": round(315 / 84.5, 2),
        "thin matmul": 1,
    }
