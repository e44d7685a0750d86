"""What is derived from a micro-batch lives as long as that micro-batch."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist

from tests.support.context_parallel import cumulative, hidden_pairs
from tests.support.differential import Case, CaseTrainer
from tests.support.errors import error_of
from tests.support.kernels import distance, needs_emulator
from tests.support.rank import device
from tests.support.ranks import on_npu

FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
PARTS = {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mla_up_proj"]}
# None of these changes the buffer's version on every rank.
REFILLS = {
    "data": lambda buffer, new: buffer.data.copy_(new),
    "foreach": lambda buffer, new: torch._foreach_copy_([buffer], [new]),
    "broadcast": lambda buffer, new: dist.broadcast(
        buffer if dist.get_rank() else buffer.copy_(new), 0
    ),
}


def packed(offsets, longest=16):
    from megatron.core.packed_seq_params import PackedSeqParams

    return PackedSeqParams("thd", offsets, offsets, max_seqlen_q=longest, max_seqlen_kv=longest)


def forward(gpt, mask=None, params=None):
    tokens = torch.arange(16 // gpt.config.context_parallel_size, device=device())[None]
    return gpt(tokens, tokens, mask, packed_seq_params=params)


def with_gradients(trainer, logits):
    trainer.model.zero_grad_buffer()
    logits.square().sum().backward()
    return [logits.detach(), *(p.main_grad.clone() for p in trainer.gpt.parameters())]


def refilled_between_micro_batches(case):
    gpt, errors = CaseTrainer(case).gpt, {}
    scattered = hidden_pairs([16]) | torch.eye(16, dtype=torch.bool).roll(3, 0)
    masks = [
        hidden_pairs([16]),
        hidden_pairs([5, 11]),
        scattered,
        scattered.tril(-5) | hidden_pairs([16]),
    ]
    for name, refill in REFILLS.items():
        params = packed(cumulative([4, 12]))
        forward(gpt, params=params)
        refill(params.cu_seqlens_q, new := cumulative([8, 8]))
        errors[name] = distance([forward(gpt, params=params)], [forward(gpt, params=packed(new))])
        buffer = masks[0][None, None].to(device())
        for index, mask in enumerate(masks):
            refill(buffer, new := mask[None, None].to(device()))
            errors[name, index] = distance([forward(gpt, buffer)], [forward(gpt, new)])
    return errors


def refilled_before_recomputation(case):
    """As in a pipeline: the next micro-batch's forward pass comes before this one's backward."""
    trainer = CaseTrainer(case)
    wanted = with_gradients(trainer, forward(trainer.gpt, params=packed(cumulative([4, 12]))))
    params = packed(cumulative([4, 12]))
    first = forward(trainer.gpt, params=params)
    params.cu_seqlens_q.copy_(cumulative([8, 8]))
    forward(trainer.gpt, params=params)
    return {"recomputed": distance(with_gradients(trainer, first), wanted)}


def refilled_angles():
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb

    config = CaseTrainer(Case(layout="ring")).config
    x, angles, new = (torch.randn(4, n, 1, 8).to(device()) for n in (2, 1, 1))
    apply_rotary_pos_emb(x, angles, config)
    angles.data.copy_(new)
    return {"angles": distance(*([apply_rotary_pos_emb(x, a, config)] for a in (angles, new)))}


def lifetimes():
    from npu_adapter.ops import memo

    gpt, batches = CaseTrainer(Case(layout="ring", ours=FULL)).gpt, []
    gpt.decoder.layers[0].register_forward_hook(
        lambda *_: batches.append(weakref.ref(memo.current()))
    )
    params = packed(cumulative([4, 12]))
    logits = forward(gpt, params=params)
    gc.collect()
    before = batches[0]() is not None
    logits.sum().backward()
    same = batches[1]() is batches[0]()
    del logits
    gc.collect()
    return before, same, batches[0]() is None, memo.current() is None


def errors():
    from megatron.core.models.common.embeddings.rope_utils import apply_rotary_pos_emb

    gpt, offsets = CaseTrainer(Case(layout="ring")).gpt, cumulative([4, 12])
    x, angles = torch.ones(8, 1, 8, device=device()), torch.ones(8, 1, 1, 8, device=device())
    found = {
        "max_seqlen_q is 8, but": error_of(forward, gpt, None, packed(offsets, 8)),
        "12 tokens, but rotary": error_of(apply_rotary_pos_emb, x, angles, gpt.config, offsets),
    }
    mask = hidden_pairs([16])[None, None].to(device())

    def change_mask(*_):
        mask[..., -1, 0] = True

    gpt.decoder.layers[1].register_forward_pre_hook(change_mask)
    return found | {"changed in place between two layers": error_of(forward, gpt, mask)}


def syncs(model, layers):
    from npu_adapter import emulator

    ours = {**FULL, "num_layers": layers}
    gpt, counts = CaseTrainer(Case(model, layout="ring", ours=ours)).gpt, []
    mask = hidden_pairs([5, 11])[None, None].to(device())
    for inputs in ({}, {"mask": mask}, {"params": packed(cumulative([4, 12]))}):
        forward(gpt, **inputs).sum().backward()
        emulator.reset_usage()
        forward(gpt, **inputs).sum().backward()
        usage = emulator.usage()
        reduced = usage.collectives.get("all_reduce")
        counts.append((usage.syncs.total(), reduced.calls if reduced else 0, usage.launches["cos"]))
    return counts


def everything():
    distances = refilled_angles()
    for layout in ("ring", "ulysses"):
        distances[layout] = max(refilled_between_micro_batches(Case(layout=layout)).values())
    for model, ours in (("llama", FULL), ("mla", PARTS)):
        case = Case(model, layout="ring", ours=ours)
        distances[model] = max(refilled_before_recomputation(case).values())
    return {"distances": distances, "lifetimes": lifetimes(), "errors": errors()}


@pytest.fixture(scope="module")
def ranks():
    return on_npu(everything, world=2)


def test_a_refilled_buffer_is_read_anew_and_recomputation_sees_its_own_micro_batch(ranks):
    for results in ranks:
        assert not {name: error for name, error in results["distances"].items() if error > 1e-6}


def test_a_micro_batch_lives_through_its_recomputation_and_no_longer(ranks):
    assert ranks[0]["lifetimes"] == (True, True, True, True)


def test_too_small_a_longest_sequence_and_a_mask_that_changes_midway_are_refused(ranks):
    for results in ranks:
        for words, error in results["errors"].items():
            assert words in error


def all_syncs():
    return [syncs("llama", 1), syncs("llama", 3), syncs("mla", 2)]


@needs_emulator
def test_reading_a_micro_batch_costs_the_same_for_any_number_of_layers():
    assert on_npu(all_syncs, world=2)[0] == [[(0, 0, 0), (1, 2, 0), (1, 0, 0)]] * 3
