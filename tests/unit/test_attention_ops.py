"""Both routes of ops.attention against a float64 formula, one query row at a time."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from npu_adapter.acceptance import plain
from tests.support.errors import error_of
from tests.support.kernels import BF16, F32, distance, hidden, leaf, sample
from tests.support.rank import device
from tests.support.ranks import compared_with, on_npu

BATCH, HEADS, SCALE = 2, 4, 0.3


def cases():
    """Name: (query lengths, key lengths, options, sizes). Lists of lengths mean packed input."""
    torch.manual_seed(0)
    return {
        "full": (7, 7, {}, {}),
        "causal": (7, 7, {"causal": True}, {}),
        "one head for each query": (7, 7, {"causal": True}, {"key_heads": HEADS}),
        "cross": (5, 9, {}, {}),
        "decoding": (3, 9, {"causal": True}, {}),
        "window": (9, 9, {"causal": True, "window": (2, 0)}, {}),
        "two-sided window": (5, 9, {"window": (1, 2)}, {}),
        "window open to the right": (9, 9, {"window": (2, -1)}, {}),
        "window of a block": (9, 5, {"window": (2, 4)}, {}),
        "padding": (7, 7, {"mask": hidden(BATCH, 1, 1, 7)}, {}),
        "causal padding": (7, 7, {"causal": True, "mask": hidden(BATCH, 1, 1, 7)}, {}),
        "decoding padding": (3, 7, {"causal": True, "mask": hidden(BATCH, 1, 1, 7)}, {}),
        "mask by head": (5, 7, {"mask": hidden(1, HEADS, 5, 7)}, {}),
        "flat mask": (5, 7, {"mask": hidden(5, 7)}, {}),
        "narrow values": (7, 7, {"causal": True}, {"value_width": 4}),
        "bias": (5, 7, {"bias": sample(1, HEADS, 5, 7)}, {}),
        "sink": (7, 7, {"causal": True, "sink": sample(HEADS)}, {}),
        "packed": ([3, 0, 5, 1], [3, 0, 5, 1], {"causal": True}, {}),
        "packed window": ([3, 6], [3, 6], {"causal": True, "window": (1, 0)}, {}),
        "packed cross": ([3, 2], [1, 6], {}, {"value_width": 4}),
        "packed decoding": ([3, 2], [4, 6], {"causal": True}, {}),
        "outside: wide values": (7, 7, {}, {"value_width": 12}),
        "outside: wide heads": (3, 3, {}, {"width": 772}),
        "outside: softcap": (7, 7, {"causal": True, "softcap": 1.5}, {}),
    }


def operands(queries, keys, key_heads=2, width=8, value_width=8):
    q, k = ((sum(n),) if isinstance(n, list) else (n, BATCH) for n in (queries, keys))
    shapes = (*q, HEADS, width), (*k, key_heads, width), (*k, key_heads, value_width)
    small = 8 if width > 64 else 1
    return [sample(*shape) / small for shape in shapes], sample(*q, HEADS, value_width)


def formula(q, k, v, causal=False, window=(-1, -1), mask=None, **options):
    before, after = (None if side < 0 else side for side in window)
    unseen = plain.band(len(q), len(k), before, 0 if causal else after)
    unseen = unseen if mask is None else unseen | mask
    return plain.attention(q, k, v, unseen, scale=SCALE, **options)


def exact(inputs, grad, queries, keys, settings):
    leaves = q, k, v = [t.double().requires_grad_() for t in inputs]
    if "sink" in settings:
        leaves.append(settings["sink"].double().requires_grad_())
        settings = {**settings, "sink": leaves[-1]}
    if isinstance(queries, list):
        parts = zip(*(t[:, None].split(n) for t, n in ((q, queries), (k, keys), (v, keys))))  # noqa: B905
        output = torch.cat([formula(*part, **settings) for part in parts])[:, 0]
    else:
        output = formula(q, k, v, **settings)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad.double())]


def options_for(queries, keys, **settings):
    from npu_adapter.ops.attention import Options, Packing

    if isinstance(queries, list):
        settings["packing"] = Packing(tuple(accumulate(queries)), tuple(accumulate(keys)))
    moved = {k: v.to(device()) if torch.is_tensor(v) else v for k, v in settings.items()}
    return Options(SCALE, **moved)


def run(inputs, grad, options, dtypes=(F32,) * 3):
    from npu_adapter.ops.attention import attention

    leaves = [leaf(t, d) for t, d in zip(inputs, dtypes, strict=True)]
    sinks = [] if options.sink is None else [options.sink.requires_grad_()]
    output = attention(*leaves, options)
    assert output.dtype == dtypes[0]
    return [output.detach(), *torch.autograd.grad(output, leaves + sinks, grad.to(output))]


def every_case():
    from npu_adapter.ops.fallback import fallbacks

    results = {}
    for name, (queries, keys, settings, sizes) in cases().items():
        inputs, grad = operands(queries, keys, **sizes)
        wanted = exact(inputs, grad, queries, keys, settings)
        options = options_for(queries, keys, **settings)
        fallbacks.clear()
        results[name] = {
            "fp32": distance(run(inputs, grad, options), wanted),
            "plain": distance(run(inputs, grad, replace(options, fused=False)), wanted),
            "bf16": distance(run(inputs, grad, options, [BF16] * 3), wanted),
            "bf16 values": distance(run(inputs, grad, options, [F32, F32, BF16]), wanted),
            "bf16 query": distance(run(inputs, grad, options, [BF16, F32, F32]), wanted),
            "fell back": bool(fallbacks),
        }
    return results


@pytest.fixture(scope="module")
def results():
    compared_with("plain float64 torch")
    return on_npu(every_case)[0]


@pytest.mark.parametrize("name", cases())
def test_values_and_gradients_in_single_and_mixed_dtypes(results, name):
    found = dict(results[name])
    assert found.pop("fell back") == name.startswith("outside")
    for route, error in found.items():
        assert error < (2e-2 if "bf16" in route else 1e-5), route


def in_two_blocks(packed, fused):
    """Attention over two halves of the keys, merged as a ring would."""
    from npu_adapter.ops.attention import block_backward, block_forward, partial_forward
    from npu_adapter.ops.attention.merge import merge

    torch.manual_seed(0)
    queries, keys, half = ([3, 5], [4, 6], [2, 3]) if packed else (4, 8, 4)
    inputs, grad = operands(queries, keys)
    wanted = exact(inputs, grad, queries, keys, {})
    q, k, v, grad = (t.to(device()) for t in (*inputs, grad))
    rows = [[0, 1, 4, 5, 6], [2, 3, 7, 8, 9]] if packed else [[0, 1, 2, 3], [4, 5, 6, 7]]
    options = options_for(queries, half, fused=fused)
    blocks = [block_forward(q, k[r], v[r], options) for r in rows]
    merged = merge(*(partial_forward(q, k[r], v[r], options)[0] for r in rows))
    output, lse = merged.output, merged.lse()
    torch.testing.assert_close(lse, torch.logaddexp(blocks[0].lse, blocks[1].lse))
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    for r, block in zip(rows, blocks, strict=True):
        share, dk[r], dv[r] = block_backward(
            grad, q, k[r], v[r], output, lse, options, block.replay
        )
        dq += share
    errors = [distance([output, dq, dk, dv], wanted)]

    options = options_for(queries, keys, fused=fused, dropout=0.4, causal=True)
    torch.manual_seed(1)
    whole = run(inputs, grad, options)
    torch.manual_seed(1)
    output, lse, replay = block_forward(q, k, v, options)
    grads = block_backward(grad, q, k, v, output, lse, options, replay)
    return [*errors, distance([output, *grads], whole)]


def all_blocks():
    return [in_two_blocks(packed, fused) for packed in (False, True) for fused in (False, True)]


def test_blocks_merge_to_the_whole_and_replay_their_dropout():
    errors = torch.tensor(on_npu(all_blocks)[0])
    assert (errors < 1e-5).all(), errors


def dropout_seen_through_identity_values(fused):
    """With the identity for values, the output is the dropped probabilities themselves."""
    torch.manual_seed(0)
    (q, k, _), grad = operands(16, 16, key_heads=HEADS, width=16, value_width=16)
    v = torch.eye(16)[:, None, None].expand(16, BATCH, HEADS, 16)
    found = run([q, k, v], grad, options_for(16, 16, dropout=0.25, fused=fused))
    kept = found[0].cpu() != 0
    leaves = [t.double().requires_grad_() for t in (q, k, v)]
    weights = formula(*leaves[:2], v.double()) * kept / 0.75
    output = torch.einsum("qbnk,kbnd->qbnd", weights, leaves[2])
    wanted = [output.detach(), *torch.autograd.grad(output, leaves, grad.double())]
    return kept.float().mean().item(), distance(found, wanted)


@pytest.mark.parametrize("fused", [True, False])
def test_dropout_drops_its_share_and_backward_drops_the_same(fused):
    share, error = on_npu(dropout_seen_through_identity_values, fused)[0]
    assert share == pytest.approx(0.75, abs=0.04)
    assert error < 1e-5


def awkward_packings():
    from npu_adapter.ops.attention import Options, Packing
    from npu_adapter.ops.fallback import fallbacks

    torch.manual_seed(0)
    errors = []
    for causal in (False, True):
        # Real lengths 3 and 2, padded to 4 and 4, and two more tokens after the last.
        inputs, grad = operands([10], [10])
        real = [0, 1, 2, 4, 5]
        grad[[3, 6, 7, 8, 9]] = 0
        packing = Packing((4, 8), (4, 8), (3, 2), (3, 2))
        found = run(inputs, grad, Options(SCALE, causal=causal, packing=packing))
        assert all(t.isfinite().all() for t in found)
        wanted = exact([t[real] for t in inputs], grad[real], [3, 2], [3, 2], {"causal": causal})
        errors.append(distance([t[real] for t in found], wanted))
    lengths = [1] * 1023 + [2, 3]
    inputs, grad = operands(lengths, lengths)
    found = run(inputs, grad, options_for(lengths, lengths, causal=True))
    wanted = exact([t[-5:] for t in inputs], grad[-5:], [2, 3], [2, 3], {"causal": True})
    return [*errors, distance([t[-5:] for t in found], wanted)], dict(fallbacks)


def test_padded_packs_and_more_sequences_than_one_call_takes_stay_on_the_kernel():
    errors, fallbacks = on_npu(awkward_packings)[0]
    assert all(error < 1e-5 for error in errors)
    assert not fallbacks


def refusals():
    inputs, grad = operands(5, 5)
    packed, packed_grad = operands([5], [5])
    on_host = replace(options_for(5, 5), mask=hidden(5, 5))
    return {
        "bool tensor": error_of(run, inputs, grad, options_for(5, 5, mask=torch.zeros(5, 5))),
        "has shape [2, 5]": error_of(run, inputs, grad, options_for(5, 5, mask=hidden(2, 5))),
        "Move it": error_of(run, inputs, grad, on_host),
        "between 0 and 1": error_of(run, inputs, grad, options_for(5, 5, dropout=2)),
        "[t, n, d]": error_of(run, inputs, grad, options_for([5], [5])),
        "do not fit 5 tokens": error_of(run, packed, packed_grad, options_for([3, 3], [3, 3])),
        "must rise": error_of(run, packed, packed_grad, options_for([5, -1], [5, -1])),
        "equal length": error_of(run, packed, packed_grad, options_for([5], [2, 3])),
    }


def test_calls_without_a_meaning_are_refused():
    for cure, error in on_npu(refusals)[0].items():
        assert error.startswith("ValueError") and cure in error


def with_a_window_of_one_token():
    inputs, grad = operands([3, 6], [3, 6], key_heads=HEADS)
    found = run(inputs, grad, options_for([3, 6], [3, 6], window=(0, 0)))
    wanted = [inputs[2], torch.zeros_like(grad), torch.zeros_like(grad), grad]
    return [(a.cpu() - b.cpu()).abs().max().item() for a, b in zip(found, wanted, strict=True)]


def test_packed_tokens_that_see_only_themselves_have_a_backward():
    assert max(on_npu(with_a_window_of_one_token)[0]) < 1e-5
