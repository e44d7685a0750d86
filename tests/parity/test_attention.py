"""Reference: stock Megatron's own attention."""

import gc
import itertools
import weakref

import torch

from tests.support.chips import ranks_are_a5
from tests.support.errors import error_of
from tests.support.gpt import Job, Trainer, start_megatron, train, transformer_config
from tests.support.kernels import (
    F32,
    Parity,
    distance,
    hidden,
    leaf,
    needs_emulator,
    sample,
    traced_training,
    unguarded,
    with_gradients,
)
from tests.support.rank import device, on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import layer_specs
from tests.support.runs import assert_same_run

KERNEL = "npu::npu_fusion_attention"
S, B = 8, 2
SKIPPING = {"window_size": (2, 0), "window_attn_skip_freq": 3}
CAPPED = {"attn_logit_softcapping": 2.0, "apply_query_key_layer_scaling": True}

CASES = {
    "causal": {},
    "causal, mask given": {"mask": "future"},
    "causal type, other mask": {"mask": (B, 1, S, S)},
    "no mask": {"mask_type": "no_mask"},
    "padding": {"mask_type": "padding", "mask": (B, 1, 1, S)},
    "arbitrary": {"mask_type": "arbitrary", "mask": (B, 4, S, S)},
    "cross": {"mask_type": "padding", "mask": (B, 1, S, 5), "keys": 5},
    "no grouping": {"config": {"num_query_groups": 4}},
    "layer scaling": {"config": {"apply_query_key_layer_scaling": True}},
    "narrow values": {"value_width": 4},
    "window": {"config": {"window_size": (2, 0)}, "since": "0.15"},
    "layer that skips the window": {"config": SKIPPING, "since": "0.15"},
    "off by one": {"config": {"softmax_type": "off-by-one"}, "since": "0.15"},
    "learnt sink": {"config": {"softmax_type": "learnable"}, "since": "0.15"},
    "softcap": {"config": CAPPED, "since": "0.21", "fused": False},
    "unfused backend": {"backend": "unfused", "fused": False},
    "local backend": {"backend": "local", "fused": False},
    "flash backend": {"backend": "flash"},
}


def future(length):
    return torch.ones(1, 1, length, length, dtype=torch.bool, device=device()).triu(1)


def build(mask_type="causal", dtype=F32, config=(), backend="auto", tp=1, **options):
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.enums import AttnBackend, AttnMaskType

    job = Job(
        tp=tp, dtype=dtype, config={"attention_backend": AttnBackend[backend], **dict(config)}
    )
    module = DotProductAttention(
        transformer_config(job), 3, AttnMaskType[mask_type], "self", **options
    )
    return module.to(device())


def run_case(dtype, mask=None, keys=S, value_width=8, fused=None, **settings):
    torch.manual_seed(0)
    groups = settings.get("config", {}).get("num_query_groups", 2)
    shapes = (S, B, 4, 8), (keys, B, groups, 8), (keys, B, groups, value_width)
    q, k, v = leaves = [leaf(sample(*shape), dtype) for shape in shapes]
    mask = future(S) if mask == "future" else mask and hidden(*mask).to(device())
    sizes = {"k_channels": 8, "v_channels": value_width} if on_npu_side() else {}
    module = build(dtype=dtype, **settings, **sizes)
    for sink in module.parameters():
        sink.data.copy_(torch.arange(4) / 2)
    if on_npu_side():
        output = module(q, k, v, mask)
    else:  # Stock attention has one head size. Zeros in the values change nothing else.
        output = module(q, k, torch.nn.functional.pad(v, (0, 8 - value_width)), mask)
        output = output.view(S, B, 4, 8)[..., :value_width].flatten(2)
    return with_gradients(output, *leaves, *module.parameters())


PARITY = Parity(run_case, CASES)


@PARITY.each
def test_values_and_gradients_match_stock(name, dtype):
    operators = PARITY.check(name, dtype)
    # An A5's kernel takes a sink only in half precision.
    is_refused = name in ("off by one", "learnt sink") and dtype == F32 and ranks_are_a5()
    assert (KERNEL in operators) == (CASES[name].get("fused", True) and not is_refused)
    assert ("aten::baddbmm" in operators) == (name == "local backend")


def test_training_calls_the_kernel_and_matches_stock():
    job = Job(steps=2)
    ours, operators = on_npu(traced_training, job.but(tp=2), world=2)[0]
    assert {KERNEL, f"{KERNEL}_grad"} <= operators
    assert_same_run(ours, on_reference(train, job)[0], relative=True)


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32, device=device())


def packed(real, padded=None):
    from megatron.core.packed_seq_params import PackedSeqParams

    sides = [offsets(*ends) if ends else None for ends in (real, real, padded, padded)]
    longest = max(end - start for start, end in itertools.pairwise(padded or real))
    return PackedSeqParams("thd", *sides, max_seqlen_q=longest, max_seqlen_kv=longest)


def logits_and_gradients(gpt, tokens, mask, real, **options):
    logits = gpt(tokens, torch.zeros_like(tokens), mask, **options)
    return with_gradients(logits[real], *gpt.parameters())


def tokens_of_lengths_5_and_8():
    return (torch.arange(16).view(2, 8) * 7 % 64).to(device())


def each_sequence_alone():
    gpt, tokens = Trainer(Job(sequence=8)).gpt, tokens_of_lengths_5_and_8()
    rows = [tokens[:1, :5], tokens[1:]]
    logits = [gpt(row, torch.zeros_like(row), future(row.shape[1]))[0] for row in rows]
    return with_gradients(torch.cat(logits), *gpt.parameters())


def in_one_batch():
    trainer, tokens = Trainer(Job(sequence=8)), tokens_of_lengths_5_and_8()
    gpt = trainer.build_gpt()
    gpt.to(device()).load_state_dict(trainer.gpt.state_dict())
    real = torch.arange(8, device=device()) < torch.tensor([[5], [8]], device=device())
    results = {}
    for side, shift in (("right", 0), ("left", 3)):
        ids, own = (torch.stack([t[0].roll(shift), t[1]]) for t in (tokens, real))
        masks = {"padding mask": ~own[:, None, None], "full mask": ~own[:, None, None] | future(8)}
        for name, mask in {**masks, **({} if shift else {"no mask": None})}.items():
            before = None if mask is None else mask.clone()
            results[f"{name}, padded on the {side}"] = logits_and_gradients(gpt, ids, mask, own)
            assert mask is None or torch.equal(mask, before)
            others = logits_and_gradients(gpt, ids.masked_fill(~own, 63), mask, own)
            assert torch.equal(others[0], results[f"{name}, padded on the {side}"][0])
    row, everything = tokens[real][None], real[real][None]
    results["packed"] = logits_and_gradients(
        gpt, row, None, everything, packed_seq_params=packed([0, 5, 13])
    )
    results["packed with padding"] = logits_and_gradients(
        gpt,
        tokens.view(1, 16),
        None,
        real.view(1, 16),
        packed_seq_params=packed([0, 5, 13], [0, 8, 16]),
    )
    malformed = [~real, (~real[:, None, None]).float(), future(7), [[True]], future(8).cpu()]
    return results, [error_of(gpt, tokens, tokens, mask) for mask in malformed]


def test_padded_and_packed_batches_match_each_sequence_alone():
    """The caller's mask stays as it was, and the ids of padding tokens do not matter."""
    (results, errors), alone = on_npu(in_one_batch)[0], on_reference(each_sequence_alone)[0]
    assert len(results) == 7
    for name, ours in results.items():
        assert distance(ours, alone) < 1e-4, name
    assert all(error.startswith("ValueError: The attention mask") for error in errors), errors


def in_chunks(spec, window):
    from megatron.core.inference.contexts import StaticInferenceContext

    from tests.support.gpt import fill_weights

    trainer = Trainer.__new__(Trainer)
    trainer.job = Job(spec=spec, sequence=8, config={"window_size": window})
    trainer.config = transformer_config(trainer.job)
    gpt = trainer.build_gpt()
    fill_weights(gpt.to(device()).eval())
    tokens, context, logits = tokens_of_lengths_5_and_8(), StaticInferenceContext(2, 8), []
    getattr(context, "config", context).materialize_only_last_token_logits = False
    for chunk in tokens.split([3, 1, 4], 1):
        logits.append(
            gpt(chunk, chunk, None, inference_context=context, runtime_gather_output=True)
        )
        context.sequence_len_offset += chunk.shape[1]
    return distance([torch.cat(logits, 1)], [gpt(tokens, tokens, None)])


@torch.no_grad()
def errors_in_chunks():
    start_megatron()
    return [in_chunks(spec, window) for spec in layer_specs() for window in (None, (2, 0))]


def test_several_new_tokens_on_a_kv_cache_do_not_see_the_future():
    assert max(on_npu(errors_in_chunks)[0]) < 1e-5


def transformer_engine_habits():
    from megatron.core.transformer.enums import AttnMaskType

    start_megatron()
    q, k, v = (leaf(sample(S, B, heads, 8)) for heads in (4, 2, 2))
    padding, bias = hidden(B, 1, 1, S).to(device()), sample(1, 4, S, S).to(device())
    causal, padded = build(cp_comm_type="a2a"), build("padding")
    wanted = [causal(q, k, v, None), padded(q, k, v, padding)]
    causal.mask_type_decides = True
    found = [causal(q, k, v, ~future(S), num_splits=None), padded(q, k, v, (~padding, padding))]
    # A bias of minus infinity, near enough, is a mask.
    wanted.append(wanted[1])
    found.append(causal(q, k, v, None, AttnMaskType.no_mask, padding * -1e4))
    learnt = bias.clone().requires_grad_()
    wanted.append(causal(q, k, v, None, attention_bias=bias))
    found.append(causal(q, k, v, None, attention_bias=learnt))
    bias_gradient = with_gradients(found[-1], learnt)[1]
    return distance(found, wanted), bias_gradient.abs().max().item(), causal.cp_comm_type


def test_takes_what_megatron_passes_to_transformer_engine():
    error, bias_gradient, cp_comm_type = on_npu(transformer_engine_habits)[0]
    assert error < 1e-5
    assert bias_gradient > 0.1
    assert cp_comm_type == "a2a"


def dropout_on_this_rank():
    from megatron.core import tensor_parallel

    start_megatron(tp=2)
    module = build(config={"attention_dropout": 0.5}, tp=2)
    q, k, v = leaves = [leaf(sample(S, B, heads, 8)) for heads in (2, 1, 1)]
    tracker, default = tensor_parallel.get_cuda_rng_tracker(), torch.npu.get_rng_state()
    start = dict(tracker.get_states())
    first, second = (with_gradients(module(q, k, v, None), *leaves) for _ in range(2))
    tracker.set_states(start)
    output = tensor_parallel.checkpoint(lambda *qkv: module(*qkv, None), False, q, k, v)
    output.backward(with_gradients(stand_in := q.flatten(2) * 1, stand_in)[1])
    assert distance([output.detach(), q.grad, k.grad, v.grad], first) == 0
    assert not torch.equal(first[0], second[0])
    assert torch.equal(torch.npu.get_rng_state(), default)
    return first[0], module.eval()(q, k, v, None).detach()


def test_dropout_differs_by_rank_is_replayed_and_leaves_the_default_generator_alone():
    zero, one = on_npu(dropout_on_this_rank, world=2)
    assert not torch.equal(zero[0], one[0])
    assert torch.equal(zero[1], one[1])


@unguarded
def costs():
    from npu_adapter import emulator
    from npu_adapter.mcore.attention.dot_product import packing_of

    trainer = Trainer(Job(config={"num_layers": 3, "recompute_granularity": "selective"}))
    tokens = tokens_of_lengths_5_and_8().view(1, 16)
    syncs = []
    for params in (None, packed([0, 8, 16]), packed([0, 5, 13], [0, 8, 16])):
        trainer.gpt(tokens, tokens, None)
        emulator.reset_usage()
        trainer.gpt(tokens, tokens, None, packed_seq_params=params).sum().backward()
        syncs.append(emulator.usage().syncs.total())
    params.cu_seqlens_q[1:] = offsets(4, 12)
    follows_changes = packing_of(params).query_lengths == (4, 8)
    storage = weakref.ref(params.cu_seqlens_q.untyped_storage())
    del params
    gc.collect()

    module, peaks = build(), []
    for shape, params in (((1024, 1), None), ((1024,), packed([0, 1000, 1024]))):
        q, k, v = (leaf(sample(*shape, heads, 8)) for heads in (4, 2, 2))
        emulator.reset_usage()
        held = emulator.usage().peak_memory
        output = module(q, k, v, None, packed_seq_params=params)
        launches = emulator.usage().launches
        assert params or launches == {"npu_fusion_attention": 1}, launches  # No key is repeated.
        output.sum().backward()
        peaks.append(emulator.usage().peak_memory - held)
    return syncs, follows_changes, storage() is None, peaks


@needs_emulator
def test_one_sync_for_a_packed_micro_batch_and_no_square_tensor():
    syncs, follows_changes, freed, peaks = on_npu(costs)[0]
    assert syncs == [0, 1, 1]
    assert follows_changes and freed
    assert max(peaks) < 1024 * 1024  # The size of a bool mask.


def refusals():
    start_megatron()
    q, k, v = (leaf(sample(S, heads, 8)) for heads in (4, 2, 2))

    def split_sequence():
        module = build()
        module.config.context_parallel_size = 2
        module(q[:, None], k[:, None], v[:, None], None)

    return [
        error_of(lambda: build()(q, k, v, None, packed_seq_params=packed([0, 3, 8]))),
        error_of(build, k_channels=8, v_channels=4),
        error_of(lambda: build()(q, k, v, None, packed_seq_params=packed([3, 8]))),
        error_of(split_sequence),
    ]


def test_bad_offsets_and_unserved_context_parallelism_are_refused():
    packing, head_sizes, offsets_error, split = on_npu(refusals)[0]
    assert packing is head_sizes is None
    assert "must start at 0" in offsets_error
    assert split.startswith("UnsupportedError") and "context_parallel" in split


def test_off_packed_input_and_unequal_head_sizes_fail():
    packing, head_sizes, *_ = on_npu(refusals, disable=["attention"])[0]
    assert "Packed sequence is not supported" in packing
    assert "k_channels" in head_sizes
