"""The emulator's attention keeps the card's limits and quirks."""

import pytest
import torch
from torch.nn import functional

from tests.support.kernels import (
    BF16,
    distance,
    hidden,
    leaf,
    needs_emulator,
    sample,
    with_gradients,
)
from tests.support.moe import operators_of
from tests.support.ranks import on_npu
from tests.unit.emulator.operators.limits import assert_each_raises, ones

pytestmark = needs_emulator


def attend(layout="BNSD", shape=(2, 4, 6, 8), heads=4, key=None, value=None, **options):
    q = ones(*shape)
    k = q if key is None else key
    v = k if value is None else value
    return torch.ops.npu.npu_fusion_attention(q, k, v, heads, layout, **options)


@pytest.mark.emulated
def test_input_outside_the_limits_raises():
    flags = torch.bool
    packed = {"layout": "TND", "shape": (6, 4, 8), "actual_seq_kvlen": [2, 6]}
    open_mask = ~ones(6, 6, dtype=flags)
    calls = {
        "input_layout": lambda: attend("SBND"),
        "differ in dtype": lambda: attend(key=ones(2, 4, 6, 8, dtype=BF16)),
        "no multiple": lambda: attend(key=ones(2, 3, 6, 8)),
        "Dv <= Dk": lambda: attend(value=ones(2, 4, 6, 16)),
        "<= 768": lambda: attend(shape=(1, 4, 2, 772)),
        "1 to 256": lambda: attend(shape=(1, 257, 2, 8), heads=257),
        "[2, 1, 1, 6], not": lambda: attend(atten_mask=ones(2, 1, 1, 6, dtype=flags)),
        "cannot be torch.float32": lambda: attend(atten_mask=ones(6, 6)),
        "compressed": lambda: attend(atten_mask=open_mask, sparse_mode=3),
        "contradict": lambda: attend(atten_mask=open_mask, next_tockens=0),
        "does not exist": lambda: attend(sparse_mode=99),
        "keep_prob": lambda: attend(keep_prob=0.0),
        "whatever the layout": lambda: attend(actual_seq_qlen=[6], actual_seq_kvlen=[6]),
        "cumulative": lambda: attend(**packed, actual_seq_qlen=[2, 4]),
        "sink must be": lambda: attend(sink=ones(4, dtype=BF16)),
    }
    assert_each_raises(calls)


def quirks():
    values = sample(2, 4, 6, 8).to("npu")
    blind = ones(6, 6, dtype=torch.bool)
    generator = torch.npu.default_generators[0]
    start = generator.get_offset()
    *_, offset, numels = attend(keep_prob=0.5)
    packed = attend(
        "TND",
        (3, 2, 1),
        2,
        torch.arange(6.0, device="npu").view(3, 2, 1),
        actual_seq_qlen=[2, 3],
        actual_seq_kvlen=[2, 3],
    )
    return {
        "no mask means full attention": torch.equal(
            attend(value=values, sparse_mode=3)[0], attend(value=values)[0]
        ),
        "the scale is 1": attend()[1].eq(8).all().item(),
        "the bias is scaled": attend(pse=ones(1, 4, 6, 6), scale=0.5)[1].eq(4.5).all().item(),
        "blind rows": attend(atten_mask=blind)[0].isnan().all().item(),
        "blind rows, allowed": attend(atten_mask=blind, inner_precise=2)[0].eq(0).all().item(),
        "dropout": (offset, generator.get_offset(), numels) == (start, start + 12, 2 * 4 * 6 * 6),
        "statistics by sequence": packed[1][..., 0].flatten().tolist() == [2, 2, 3, 3, 4, 5],
    }


def test_attention_has_the_cards_quirks():
    found = on_npu(quirks)[0]
    assert all(found.values()), found


def sdpa_cases():
    torch.manual_seed(0)
    cases = {
        "causal": {"is_causal": True},
        "padding": {"attn_mask": ~hidden(2, 1, 1, 7), "scale": 0.5},
        "additive": {"attn_mask": sample(5, 7)},
    }
    results = {}
    for name, options in cases.items():
        host = [sample(2, n, s, 8).requires_grad_() for n, s in ((4, 5), (2, 7), (2, 7))]
        moved = {k: v.to("npu") if torch.is_tensor(v) else v for k, v in options.items()}

        def run(leaves, settings):
            output = functional.scaled_dot_product_attention(*leaves, enable_gqa=True, **settings)
            return with_gradients(output, *leaves)

        ours, operators = operators_of(run, [leaf(t.detach()) for t in host], moved)
        results[name] = distance(ours, run(host, options)), operators
    return results


def test_sdpa_dispatches_to_the_v3_kernel_unless_the_mask_is_additive():
    for name, (error, operators) in on_npu(sdpa_cases)[0].items():
        assert error < 1e-5, name
        kernels = {"npu::npu_fusion_attention_v3", "npu::npu_fusion_attention_grad_v3"}
        assert (kernels <= operators) == (name != "additive")


def long_sequence(window):
    """Long enough for the emulator to work in several tiles."""
    from npu_adapter.ops.attention import Options, attention

    torch.manual_seed(0)
    leaves = [leaf(sample(length, 2, 4, 8)) for length in (500, 600, 600)]
    fused, plain = (
        with_gradients(attention(*leaves, Options(0.3, True, window, fused=fused)), *leaves)
        for fused in (True, False)
    )
    return distance(fused, plain)


@pytest.mark.parametrize("window", [None, (70, 0)])
def test_tiles_add_up(window):
    assert on_npu(long_sequence, window)[0] < 1e-5


@pytest.mark.emulated
def test_a_packed_band_of_one_token_has_no_backward():
    x = torch.ones(4, 1, 8, device="npu", requires_grad=True)
    mask = torch.ones(2048, 2048, dtype=torch.bool, device="npu").triu(1)
    band = {"atten_mask": mask, "sparse_mode": 4, "pre_tockens": 0, "next_tockens": 0}
    lengths = {"actual_seq_qlen": [4], "actual_seq_kvlen": [4]}
    output = torch.ops.npu.npu_fusion_attention(x, x, x, 1, "TND", **band, **lengths)[0]
    with pytest.raises(RuntimeError, match="sum to 0"):
        output.sum().backward()


@pytest.mark.emulated
def test_dropout_keeps_the_bits_of_the_generated_mask():
    torch.npu.manual_seed(5)
    zeros, one_hot = torch.zeros(1, 2, 64, 64, device="npu"), torch.eye(64, device="npu")
    mask = torch.ops.npu._npu_dropout_gen_mask(zeros, zeros.shape, 0.25, 5, 0)
    bits = (mask.cpu()[:, None] >> torch.arange(8) & 1).view(zeros.shape).bool()
    assert 0.73 < bits.float().mean() < 0.77
    for given in (None, mask):
        operands = zeros, zeros, one_hot.expand_as(zeros), 2, "BNSD"
        output = torch.ops.npu.npu_fusion_attention(*operands, keep_prob=0.75, dropout_mask=given)
        assert torch.equal(output[0].cpu() > 0, bits)
