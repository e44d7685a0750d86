"""Megatron's core attention over four ranks, against float64 attention on one."""

import pytest
import torch
import torch.distributed as dist

from npu_adapter.acceptance import plain
from tests.support.context_parallel import PLAIN, cumulative, hidden_pairs, zigzag_rows
from tests.support.errors import error_of
from tests.support.gpt import start_megatron, transformer_config
from tests.support.kernels import unguarded
from tests.support.rank import device
from tests.support.ranks import compared_with, has_npu, on_npu

RANKS, LENGTH, HEADS, DIM = 4, 32, 4, 8
ALGORITHMS = ["a2a", "p2p", "a2a+p2p"]
HIERARCHY = {"hierarchical_context_parallel_sizes": [2, 2]}
DOCUMENTS = hidden_pairs([11, 21])[None, None]
KEY_PADDING = (torch.arange(LENGTH) >= torch.tensor([[9], [30]]))[:, None, None]
BY_HEAD = torch.stack([hidden_pairs([LENGTH], (n, n)) for n in range(HEADS)])[None]

CASES = {
    "causal": {},
    "one KV head, narrow values": {"kv_heads": 1, "value_dim": 4},
    "not causal": {"window": (None, None)},
    "window inside a chunk": {"window": (2, 0)},
    "window over several chunks": {"window": (9, 0)},
    "window on both sides": {"window": (5, 3)},
    "packed": {"documents": (8, 0, 24)},
    "packed and padded": {"documents": (16, 8, 8), "real": (13, 1, 8)},
    "packed and padded, not causal": {
        "documents": (8, 24),
        "real": (3, 17),
        "window": (None, None),
    },
    "packed and padded, window": {"documents": (8, 24), "real": (7, 22), "window": (4, 0)},
    "sink": {"sink": True},
    "documents in a cut mask": {"mask": DOCUMENTS},
    "documents in an uncut mask, window": {"mask": DOCUMENTS, "cut": False, "window": (6, 0)},
    "other documents in each sample": {
        "mask": torch.stack([hidden_pairs([1, 2, 14, 15]), hidden_pairs([30, 2])])[:, None]
    },
    "a mask that is causal on rank 0 only": {
        "mask": hidden_pairs([LENGTH]).index_fill(0, torch.tensor(13), False)[None, None]
    },
    "a mask for each head": {"mask": BY_HEAD},
    "key padding, causal": {"mask": KEY_PADDING, "cut": False},
    "outside the kernel's limits": {"value_dim": 12},
    "large scores": {"magnitude": 12},
}


def core_attention(algorithm, window=(None, 0), dropout=0.0):
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.enums import AttnMaskType

    job = PLAIN.but(dropout=dropout).split(RANKS, algorithm, **HIERARCHY)
    config = transformer_config(job.but(config=job.config | {"window_size": window[0] and window}))
    mask_type = AttnMaskType.causal if window[1] == 0 else AttnMaskType.no_mask
    return DotProductAttention(config, 1, mask_type, "self", cp_comm_type=algorithm)


def sample(batch=2, kv_heads=2, value_dim=DIM):
    generator = torch.Generator().manual_seed(0)
    shapes = (HEADS, DIM), (kv_heads, DIM), (kv_heads, value_dim), (HEADS, value_dim)
    return [torch.randn(LENGTH, batch, *shape, generator=generator).double() for shape in shapes]


def own(tensor, lengths=(LENGTH,)):
    rows = zigzag_rows(lengths, RANKS, dist.get_rank())
    return tensor.detach()[rows].float().to(device())


def packed_parameters(documents, real=()):
    from megatron.core.packed_seq_params import PackedSeqParams

    lengths, padded = cumulative(real or documents), cumulative(documents) if real else None
    return PackedSeqParams("thd", lengths, lengths, padded, padded)


def ours_and_exact(
    algorithm,
    window=(None, 0),
    documents=(),
    real=(),
    mask=None,
    cut=True,
    sink=False,
    magnitude=1,
    **sizes,
):
    lengths = documents or (LENGTH,)
    *whole, grad = sample(1 if documents else 2, **sizes)
    whole[0] *= magnitude
    whole = [x.requires_grad_() for x in whole]
    pairs = zip(lengths, real or lengths, strict=True)
    counted = torch.cat([torch.arange(length) < tokens for length, tokens in pairs])
    counted = counted.view(-1, 1, 1, 1)
    hidden = hidden_pairs(lengths, window, real)
    if mask is not None:
        replaces_causality = mask.shape[2] > 1 and window[0] is None
        hidden = mask if replaces_causality else mask | hidden
    sinks = [torch.arange(HEADS).double().requires_grad_()] if sink else []
    output = plain.attention(*whole, hidden, sink=sinks[0] if sink else None) * counted
    exact = [output, *torch.autograd.grad(output, whole + sinks, grad)]
    exact = [own(x, lengths) for x in exact[:4]] + [x.float().to(device()) for x in exact[4:]]

    module = core_attention(algorithm, window)
    inputs = [own(x, lengths).requires_grad_() for x in whole]
    if sink:
        module.softmax_offset = sinks[0].detach().float().to(device()).requires_grad_()
    if mask is not None:
        mask = mask[:, :, zigzag_rows(lengths, RANKS, dist.get_rank())] if cut else mask
        mask = mask.to(device())
    if documents:
        packed = packed_parameters(documents, real)
        output = module(*(x[:, 0] for x in inputs), None, packed_seq_params=packed)
    else:
        output = module(*inputs, mask)
    output = output.reshape(exact[0].shape) * own(counted, lengths)
    output.backward(own(grad, lengths))
    ours = [output, *(x.grad for x in inputs)]
    if sink:
        dist.all_reduce(module.softmax_offset.grad)
        ours.append(module.softmax_offset.grad)
    return ours, exact


def with_dropout(algorithm):
    """One-hot values lay the dropped probabilities bare, a few keys at a time."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker

    module, tracker = core_attention(algorithm, (9, 0), dropout=0.5), get_cuda_rng_tracker()
    states = tracker.get_states()

    def replayed(*inputs):
        tracker.set_states(dict(states))
        return module(*inputs, None).view(-1, 2, HEADS, DIM)

    *whole, grad = sample()
    one_hot = torch.eye(LENGTH)[:, None, None].expand(-1, 2, 2, -1).split(DIM, -1)
    mine = torch.cat([replayed(own(whole[0]), own(whole[1]), own(v)) for v in one_hot], -1)
    kept = torch.zeros(LENGTH, 2, HEADS, LENGTH)
    kept[zigzag_rows([LENGTH], RANKS, dist.get_rank())] = (mine > 0).float().cpu()
    kept = kept.to(device())
    dist.all_reduce(kept)
    kept, hidden = kept.cpu().permute(1, 2, 0, 3), hidden_pairs([LENGTH], (9, 0))
    query, key, value = (x.requires_grad_() for x in whole)
    output = plain.mix(plain.probabilities(query, key, hidden) * kept * 2, value)
    exact = [own(x) for x in (output, *torch.autograd.grad(output, whole, grad))]
    inputs = [own(x).requires_grad_() for x in whole]
    output = replayed(*inputs)
    return {
        "pair": ([output, *torch.autograd.grad(output, inputs, own(grad))], exact),
        "kept": kept,
        "state": [state.tolist() for state in tracker.get_states().values()],
        "next differs": not torch.equal(module(*inputs, None), output.flatten(2)),
    }


def refusals(algorithm):
    module = core_attention(algorithm)
    q, k, v, _ = map(own, sample(1))
    flat = [x[:, 0] for x in (q, k, v)]

    def packed(*lengths):
        return error_of(module, *flat, None, packed_seq_params=packed_parameters(lengths))

    return {
        "sequence 0 has 12 tokens": packed(12, 20),
        "end at [8], but 4 context-parallel ranks hold 32": packed(8),
        "the sequence has 28 tokens": error_of(module, q[:7], k[:7], v[:7], None),
        "[batch, 1, 8, 32]": error_of(module, q, k, v, DOCUMENTS[..., :8, :8].to(device())),
        "attention bias": error_of(module, q, k, v, None, attention_bias=q),
    }


@unguarded
def traffic(algorithm):
    """Collectives of a second layer, which is handed the causal mask that the first one saw."""
    from npu_adapter import emulator
    from npu_adapter.ops import memo

    module = core_attention(algorithm)
    inputs = [own(x).requires_grad_() for x in sample()[:3]]
    mask = own(hidden_pairs([LENGTH])).bool()[None, None]
    with memo.micro_batch():
        module(*inputs, mask)
        emulator.reset_usage()
        output = module(*inputs, mask)
    forward = emulator.usage()
    output.backward(output.detach())
    totals = forward.collectives, emulator.usage().collectives
    calls = [{kind: t.calls for kind, t in total.items() if kind != "recv"} for total in totals]
    launches = (forward.launches[f"npu_{n}"] for n in ("fusion_attention", "ring_attention_update"))
    return *calls, *launches, emulator.usage().syncs.total()


def order_of_events():
    """What the ring's forward pass does, in order."""
    from unittest import mock

    from npu_adapter.parallel.context import ring

    events, send, compute = [], dist.batch_isend_irecv, ring.partial_forward

    def sent(transfers):
        events.append("send")
        return [*send(transfers), mock.Mock(wait=lambda: events.append("wait"))]

    with (
        mock.patch.object(dist, "batch_isend_irecv", sent),
        mock.patch.object(ring, "partial_forward", lambda *a: events.append("step") or compute(*a)),
    ):
        core_attention("p2p")(*map(own, sample()[:3]), None)
    return events


def with_a_group_for_the_micro_batch():
    """Dynamic context parallelism: ranks 0 and 1 share a sequence; the others have their own."""
    pair, rank = dist.new_group([0, 1]), dist.get_rank()
    packed = packed_parameters([8, 24])
    packed.local_cp_size, packed.cp_group = (2, pair) if rank < 2 else (1, None)
    rows = zigzag_rows([8, 24], 2, rank) if rank < 2 else torch.arange(LENGTH)
    whole = sample(1)[:3]
    inputs = [x[rows, 0].float().to(device()) for x in whole]
    output = core_attention("p2p")(*inputs, None, packed_seq_params=packed)
    return output.cpu(), plain.attention(*whole, hidden_pairs([8, 24]))[rows, 0].float()


def everything():
    start_megatron(context_parallel_size=RANKS, **HIERARCHY)
    results = {"events": order_of_events(), "dynamic": with_a_group_for_the_micro_batch()}
    for algorithm in ALGORITHMS:
        results[algorithm] = {name: ours_and_exact(algorithm, **c) for name, c in CASES.items()}
        for check in (with_dropout, refusals, *[traffic] * (not has_npu())):
            results[algorithm][check.__name__] = check(algorithm)
    return results


@pytest.fixture(scope="module")
def ranks():
    compared_with("plain float64 torch")
    return on_npu(everything, world=RANKS)


each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


@each_algorithm
@pytest.mark.parametrize("case", CASES)
def test_output_and_gradients(algorithm, case, ranks):
    tolerance = 1e-5 * CASES[case].get("magnitude", 1)
    for results in ranks:
        torch.testing.assert_close(*results[algorithm][case], atol=tolerance, rtol=1e-5)


@each_algorithm
def test_dropout_is_replayed_in_backward_and_differs_between_ranks(algorithm, ranks):
    runs = [results[algorithm]["with_dropout"] for results in ranks]
    for run in runs:
        torch.testing.assert_close(*run["pair"], atol=1e-5, rtol=1e-5)
        assert run["next differs"]
        # Megatron saves one generator state for the whole group.
        assert run["state"] == runs[0]["state"]
    kept = runs[0]["kept"]
    assert kept[..., ~hidden_pairs([LENGTH], (9, 0))].mean() == pytest.approx(0.5, abs=0.05)
    by_head = kept.transpose(0, 1).flatten(1)
    by_chunk = torch.stack([kept[..., i : i + 4, i : i + 4].flatten() for i in range(0, LENGTH, 4)])
    assert len(by_head.unique(dim=0)) == HEADS and len(by_chunk.unique(dim=0)) == 2 * RANKS


@each_algorithm
def test_bad_input_is_refused_on_every_rank(algorithm, ranks):
    for results in ranks:
        for words, error in results[algorithm]["refusals"].items():
            assert error.startswith("UnsupportedError") and words in error


@pytest.mark.skipif(has_npu(), reason="only the emulator counts collectives")
def test_collectives_kernel_calls_and_host_waits_of_a_layer(ranks):
    for results in ranks:
        assert results["a2a"]["traffic"] == ({"all_to_all": 2}, {"all_to_all": 4}, 1, 0, 0)
        assert results["p2p"]["traffic"] == ({"send": 3}, {"send": 9}, 4, 3, 0)


def test_each_send_of_the_ring_is_under_way_during_a_step(ranks):
    assert ranks[0]["events"] == ["send", "step", "wait"] * 3 + ["step"]


def test_a_micro_batch_may_bring_its_own_group(ranks):
    for results in ranks:
        torch.testing.assert_close(*results["dynamic"])
