"""The chunked recurrences against their definitions in float64, and against transformers."""

import functools
from unittest import mock

import pytest
import torch

from tests.support import recurrences as exact
from tests.support.errors import error_of
from tests.support.kernels import BF16, F32, TOLERANCE, distance, sample, unguarded
from tests.support.moe import operators_of
from tests.support.rank import device
from tests.support.ranks import compared_with, on_npu

PACKED = {"batch": 1, "tokens": 150, "bounds": [0, 1, 3, 3, 64, 66, 141, 150]}
CASES = {
    "chunks and a rest": {},
    "one token from a state": {"tokens": 1, "state": True},
    "three tokens from a state": {"tokens": 3, "state": True},
    "several spans from a state": {"batch": 1, "tokens": 140, "state": True, "span": 64},
    "kept for backward": {"batch": 1, "tokens": 140, "state": True, "span": 64, "keep": True},
    "chunks in one span": {"tokens": 140, "state": True, "chunk": 32},
    "packed bf16": {**PACKED, "dtype": BF16},
    "packed": {**PACKED, "span": 128},
    "packed, each from a state": {**PACKED, "state": True},
    "steep and flat decays": {"steep": True},
    "one token repeated": {"repeated": True},
    "bf16": {"dtype": BF16},
    "fp16, from a state": {"dtype": torch.float16, "state": True},
    "one token more than a chunk": {"tokens": 65, "chunk": 64},
    "packed, with empty ends": {**PACKED, "bounds": [0, 0, 128, 129, 150, 150], "state": True},
    "under autocast": {"autocast": True},
}
#: On the AI CPU, or waiting for the device.
SLOW = (
    "_solve",
    "inv",
    "searchsorted",
    "bucketize",
    "cummax",
    "sort",
    "nonzero",
    "item",
    "index_put",
)


def delta_rule(batch, tokens, sequences, bounds, state, steep, repeated):
    from npu_adapter.ops.ssm.gated_delta_rule import chunk_gated_delta_rule

    q, k = sample(2, batch, tokens, 2, 8)
    v, g, beta = sample(batch, tokens, 4, 6), *sample(2, batch, tokens, 4)
    g, beta = -g.abs() / 8, beta.sigmoid().to(BF16).float()
    if steep:
        g[:, ::7] = -8192
    if repeated:
        k, g, beta = k[:, :1].expand_as(k), g / 1024, beta.clamp(min=0.875)
    inputs = [q, k, v, g, beta, *([sample(sequences, 4, 8, 6)] if state else [])]

    def call(rule, q, k, v, g, beta, initial=None):
        options = {"initial_state": initial, "output_final_state": state, "cu_seqlens": bounds}
        return rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True, **options)[: 1 + state]

    return inputs, *(functools.partial(call, f) for f in (chunk_gated_delta_rule, exact.delta_rule))


def mamba_scan(batch, tokens, sequences, bounds, state, steep, repeated):
    from npu_adapter.ops.ssm.mamba_scan import mamba_chunk_scan_combined
    from npu_adapter.ops.ssm.packed import sequence_numbers

    (x, z), (B, C) = sample(2, batch, tokens, 4, 6), sample(2, batch, tokens, 2, 8)
    dt, A, D, bias = sample(batch, tokens, 4), -sample(4).abs() / 4, sample(4), sample(4)
    if steep:
        dt[:, ::7] = 8192
        x[:, ::7] /= 8192
    if repeated:
        B, A, D = B[:, :1].expand_as(B), A / 1024, sample(4, 6)
    inputs = [x, dt, A, B, C, D, z, bias, *([sample(sequences, 4, 6, 8)] if state else [])]

    def ours(x, dt, A, B, C, *rest):
        options = {"dt_softplus": True, "return_final_states": state and not bounds}
        if bounds and state:
            options |= {"cu_seqlens": torch.tensor(bounds), "return_varlen_states": True}
        elif bounds:
            options["seq_idx"] = sequence_numbers(bounds, tokens, x.device)
        found = mamba_chunk_scan_combined(x, dt, A, B, C, 128, *rest, **options)
        return found if state else [found]

    return inputs, ours, lambda *t: exact.mamba_scan(*t, cu_seqlens=bounds)[: 1 + state]


def convolution(batch, tokens, sequences, bounds, state, steep, repeated):
    from npu_adapter.ops.ssm.convolution import causal_conv1d

    inputs = [sample(batch, tokens, 5), sample(5, 4), sample(5)]

    def call(convolve, x, weight, bias, initial=None):
        options = {"initial_state": initial, "output_final_state": state, "cu_seqlens": bounds}
        return convolve(x, weight, bias, activation="silu", **options)[: 1 + state]

    inputs += [sample(sequences, 5, 4)] if state else []
    return inputs, *(functools.partial(call, f) for f in (causal_conv1d, exact.convolution))


KERNELS = [delta_rule, mamba_scan, convolution]


def values_and_gradients(function, inputs, place, dtype):
    leaves = [tensor.to(place, dtype, copy=True).requires_grad_() for tensor in inputs]
    outputs = function(*leaves)
    torch.manual_seed(1)
    grads = [sample(*output.shape).to(output) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, grads)]


def build(kernel, batch=2, tokens=70, bounds=None, state=False, steep=False, repeated=False):
    torch.manual_seed(0)
    sequences = len(bounds) - 1 if bounds else batch
    return kernel(batch, tokens, sequences, bounds, state, steep, repeated)


def error_in(kernel, dtype=F32, span=2048, chunk=128, autocast=False, keep=False, **case):
    import npu_adapter
    from npu_adapter.ops.ssm import chunks, gated_delta_rule

    chunks.SPAN, chunks.scan.__defaults__ = span, (chunk, False)
    gated_delta_rule._chunk = lambda _: chunk
    (npu_adapter.apply if keep else npu_adapter.undo)("keep_scans")
    inputs, ours, theirs = build(kernel, **case)
    ours = torch.autocast("npu", BF16, enabled=autocast)(ours)
    found = values_and_gradients(ours, inputs, device(), dtype)
    assert found[0].dtype == dtype
    return distance(found, values_and_gradients(theirs, inputs, "cpu", torch.float64))


def all_errors():
    return {(k.__name__, name): error_in(k, **CASES[name]) for k in KERNELS for name in CASES}


@pytest.fixture(scope="module")
def errors():
    compared_with("float64 torch")
    return on_npu(all_errors)[0]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kernel", [kernel.__name__ for kernel in KERNELS])
def test_values_and_gradients_match_the_float64_recurrence(errors, kernel, name):
    bound = {**TOLERANCE, torch.float16: TOLERANCE[BF16] / 8}[CASES[name].get("dtype", F32)]
    if (kernel, name) == ("delta_rule", "one token repeated"):
        bound = 3e-5  # The decay's gradient nearly cancels: Megatron's torch route is 1.7e-5 off.
    assert errors[kernel, name] < bound


def errors_of_second_derivatives():
    def second(function, inputs, place, dtype):
        leaves = [tensor.to(place, dtype, copy=True).requires_grad_() for tensor in inputs]
        loss = sum(output.square().sum() for output in function(*leaves))
        grads = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    built = [build(kernel, 1, 40, state=True) for kernel in KERNELS]
    return [
        distance(second(ours, inputs, device(), F32), second(theirs, inputs, "cpu", torch.float64))
        for inputs, ours, theirs in built
    ]


def test_second_derivatives_match_too():
    assert max(on_npu(errors_of_second_derivatives)[0]) < TOLERANCE[F32]


def errors_against_transformers():
    from transformers.models.mamba2 import modeling_mamba2 as mamba2
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    from npu_adapter.ops.ssm.gated_norm import GatedRMSNorm

    def rule(q, k, v, g, beta, state):
        q, k = (t.repeat_interleave(2, 2) for t in (q, k))
        return torch_chunk_gated_delta_rule(q, k, v, g, beta, 64, state, True, True)

    def scan(x, dt, A, B, C, D, z, bias, state):
        options = {"dt_softplus": True, "return_final_states": True}
        y, final = mamba2.mamba2_chunk_scan(x, dt, A, B, C, 16, D, bias, state, **options)
        return y * torch.nn.functional.silu(z), final

    def norm(module):
        return lambda weight, *t: [torch.func.functional_call(module, {"weight": weight}, t)]

    pairs = [(*build(k, state=True)[:2], f) for k, f in [(delta_rule, rule), (mamba_scan, scan)]]
    norms = GatedRMSNorm(16, 1e-6, 8, False), mamba2.Mamba2RMSNormGated(16, 8)
    pairs.append(([sample(16), *sample(2, 3, 5, 16)], *map(norm, norms)))
    return [
        distance(
            values_and_gradients(ours, inputs, device(), F32),
            values_and_gradients(theirs, inputs, "cpu", F32),
        )
        for inputs, ours, theirs in pairs
    ]


def test_values_and_gradients_match_transformers():
    pytest.importorskip("transformers", "5.27")
    compared_with("transformers' torch implementations")
    assert max(on_npu(errors_against_transformers)[0]) < TOLERANCE[F32]


@unguarded
def operators_in_training():
    found = set()
    for kernel in KERNELS:
        inputs, ours, _ = build(kernel)
        leaves = [tensor.to(device()).requires_grad_() for tensor in inputs]
        found |= operators_of(lambda f=ours, t=leaves: f(*t)[0].sum().backward())[1]
    return found


def test_training_uses_no_operator_that_is_slow_on_an_npu():
    operators = {name[6:] for name in on_npu(operators_in_training)[0] if name[:6] == "aten::"}
    assert "bmm" in operators
    assert not [name for name in operators if any(word in name for word in SLOW)]


def errors_in_speculation_and_prefix_caching():
    """Both need the state after some token in the middle."""
    from npu_adapter.ops.ssm import mamba_scan as ours
    from npu_adapter.ops.ssm.convolution import causal_conv1d_update

    inputs = [t.to(device()) for t in build(mamba_scan, 2, 11, state=True)[0]]
    x, dt, A, B, C, D, z, bias, state = inputs
    slots = torch.tensor([1, 0], device=device())

    def after(tokens):
        cut = [t[:, :tokens] if t.dim() > 2 else t for t in inputs[:-1]]
        return exact.mamba_scan(*cut, inputs[-1])

    def edges(*numbers):
        return torch.tensor(numbers, device=device())

    cache, drafts = state[slots], x.new_zeros(2, 11, *state.shape[1:])
    wide_dt, wide_D, wide_bias = (t[..., None].expand(*t.shape, 6) for t in (dt, D, bias))
    wide = x, wide_dt, A[:, None, None].expand(4, 6, 8), B, C, wide_D, z, wide_bias
    y = ours.selective_state_update(cache, *wide, True, slots, drafts)
    pairs = [*zip([y, cache[slots]], after(11), strict=True), (drafts[slots, 4], after(5)[1])]

    rows = [t.flatten(0, 1) for t in (x, dt, B, C, z)]
    chunks, out = (4, edges(0, 4, 8, 11, 15, 19, 22, 22), edges(2, 5), None), x.new_empty(22, 4, 6)
    arguments = *rows[:2], A, *rows[2:4], *chunks, out, D, rows[4], bias, state, True
    final, raw = ours.mamba_chunk_scan_combined_varlen(*arguments, return_raw_states=True)
    pairs += [(out.view_as(x), after(11)[0]), (final, after(11)[1]), (raw[[1, 4]], after(8)[1])]

    tokens, weight, bias, state = (t.to(device()) for t in build(convolution, 2, 3, state=True)[0])
    cache, drafts = state[slots], x.new_zeros(2, 3, 5, 4)
    y = causal_conv1d_update(tokens, cache, weight, bias, "silu", slots, drafts)
    pairs += zip([y, cache[slots]], exact.convolution(tokens, weight, bias, state), strict=True)
    pairs.append((drafts[slots, 1], exact.convolution(tokens[:, :2], weight, bias, state)[1]))
    return [distance([found], [wanted]) for found, wanted in pairs]


def test_states_in_the_middle_of_a_sequence():
    assert max(on_npu(errors_in_speculation_and_prefix_caching)[0]) < TOLERANCE[F32]


def caches_after_writes():
    from npu_adapter.ops.ssm.slots import write_slots

    caches = []
    for slots in ([-1, 2, -1], [1, -1, 0], [-1, -1, -1]):
        caches.append(torch.tensor([[1.0], [2.0], [3.0]], device=device()))
        rows = torch.tensor([[10.0], [20.0], [30.0]], device=device())
        write_slots(caches[-1], torch.tensor(slots, dtype=torch.int32, device=device()), rows)
    return [cache.flatten().tolist() for cache in caches]


def test_rows_of_padding_leave_the_cache_alone():
    assert on_npu(caches_after_writes) == [[[1, 2, 20], [30, 10, 3], [1, 2, 3]]]


def drafts_after_writes():
    from npu_adapter.ops.ssm.slots import write_steps

    cache = torch.zeros(3, 3, 1, device=device())
    rows = torch.arange(1.0, 7.0, device=device()).view(3, 2, 1)
    slots = torch.tensor([2, -1, 0], dtype=torch.int32, device=device())
    index_copy, dense = torch.Tensor.index_copy_, []

    def watched(target, *rest):
        dense.append(target.is_contiguous())
        return index_copy(target, *rest)

    with mock.patch.object(torch.Tensor, "index_copy_", watched):
        write_steps(cache, slots, rows, first=1)
    return cache[..., 0].tolist(), dense


def test_drafts_are_written_into_the_dense_cache():
    assert on_npu(drafts_after_writes) == [([[0, 5, 6], [0, 0, 0], [0, 1, 2]], [True])]


def errors_of_bad_bounds():
    cases = [(1, [1, 70]), (1, [0, 40, 30, 70]), (1, [0, 71]), (2, [0, 70])]
    built = [build(k, batch, bounds=b) for k in (delta_rule, convolution) for batch, b in cases]
    return [error_of(ours, *(t.to(device()) for t in inputs)) for inputs, ours, _ in built]


def test_bad_bounds_are_refused():
    causes = ["cu_seqlens must start at 0"] * 3 + ["need a batch of 1"]
    for error, cause in zip(on_npu(errors_of_bad_bounds)[0], causes * 2, strict=True):
        assert cause in error
