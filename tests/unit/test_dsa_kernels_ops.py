"""Reference: the formulas in float64, with autograd's gradients, and transformers' bf16 code."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.kernels import BF16, F32, needs_emulator
from tests.support.moe import operators_of
from tests.support.ranks import on_npu

LOSS = "npu_{}_lightning_indexer_grad_kl_loss"
SHARED = {"npu_lightning_indexer", "npu_sparse_flash_attention", "npu_sparse_flash_attention_grad"}
#: Each query's first key and the end of its keys.
BOUNDS = {
    "one": lambda: [(0, end) for end in range(1, 12)],
    "pack": lambda: [(a, end + 1) for a, b in ((0, 1), (1, 8), (8, 13)) for end in range(a, b)],
    # A rank's share of two documents under context parallelism.
    "zigzag": lambda: [(0, 3), (0, 4), (0, 13), (0, 14), *((16, e) for e in (18, 19, 30, 31))],
    "long": lambda: [(0, 1), (0, 2), *((2, end) for end in range(1098, 1101))],
    "32k": lambda: [(0, end) for end in range(32765, 32769)],
}


def inputs(bounds, dtype, heads=32, index_heads=8, head=128, rope=64, latent=512, spread=1):
    torch.manual_seed(0)
    starts, ends = torch.tensor(BOUNDS[bounds]()).T
    rows, keys = len(starts), int(ends.max())
    tensors = {
        "query": torch.randn(rows, heads, head + rope) * spread,
        "key": torch.randn(keys, 1, latent + rope),
        "up": torch.randn(heads, head, latent) * latent**-0.5,
        "index_query": torch.randn(rows, index_heads, head),
        "weights": torch.randn(rows, index_heads) * (index_heads * head) ** -0.5,
        "index_key": torch.randn(keys, head),
        "grad": torch.randn(rows, heads, latent),
    }
    own = torch.einsum("tnd,ndc->tnc", tensors["query"][..., :head], tensors["up"])
    tensors["absorbed"] = torch.cat([own, tensors["query"][..., head:]], -1)
    visible = (torch.arange(keys) >= starts[:, None]) & (torch.arange(keys) < ends[:, None])
    rounded = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    scale = (head + rope) ** -0.5
    return SimpleNamespace(**rounded, starts=starts, ends=ends, visible=visible, scale=scale)


def leaves(given, to):
    names = "absorbed", "key", "index_query", "weights", "index_key"
    return [getattr(given, name).to(to, copy=True).requires_grad_() for name in names]


def ours(given, count, is_sparse, relu=True, group=None):
    from npu_adapter.ops import dsa_kernels as dsa

    query, key, *others = tensors = leaves(given, "npu")
    ranks, rank = (group.size(), group.rank()) if group else (1, 0)

    def own(tensor, dim=1):
        return tensor.to("npu").chunk(ranks, dim)[rank]

    indexer, runs = dsa.Indexer(*others, relu), dsa.runs_of(given.starts, given.ends)
    indices = dsa.select(indexer, runs, count)
    output, lse = dsa.attend(own(query), key, given.grad.shape[-1], indices, runs, given.scale)
    teacher = dsa.Teacher(own(query.detach()), key.detach(), given.scale, True, group=group)
    if is_sparse:
        teacher = teacher._replace(indices=indices, lse=lse)
    else:
        teacher = teacher._replace(query=own(given.query), up=own(given.up, 0))
    loss = dsa.indexer_loss(indexer, teacher, runs)
    grads = torch.autograd.grad([output, loss * 0.3], tensors, [own(given.grad), None])
    chosen = torch.zeros_like(given.visible)
    for row, places in enumerate(indices.cpu().long()):
        chosen[row, given.starts[row] + places[: given.ends[row] - given.starts[row]]] = True
    return chosen, [x.detach().cpu() for x in (output, loss, *grads)]


def by_formula(given, chosen, is_sparse, relu=True, dtype=torch.float64, attention=None):
    query, key, index_query, weights, index_key = tensors = leaves(given, dtype)
    width = given.grad.shape[-1]
    scores = query @ key[:, 0].T * given.scale
    sparse = scores.masked_fill(~chosen[:, None], -torch.inf).softmax(-1)
    output = attention(query, key, chosen) if attention else sparse @ key[:, 0, :width]
    taken = chosen if is_sparse else given.visible
    wide = torch.promote_types(dtype, F32)
    target = scores.detach().to(wide).masked_fill(~taken[:, None], -torch.inf).softmax(-1).mean(1)
    products = index_query @ index_key.T
    index = ((products.relu() if relu else products) * weights[..., None]).sum(1).to(wide)
    own = index.masked_fill(~taken, -torch.inf).log_softmax(1)
    loss = (torch.xlogy(target, target)[taken] - target[taken] * own[taken]).sum()
    grads = torch.autograd.grad([output, loss * 0.3], tensors, [given.grad.to(dtype), None])
    return index.detach(), [x.detach() for x in (output, loss, *grads)]


def errors(found, wanted):
    pairs = zip(found, wanted, strict=True)
    return torch.stack([(x.double() - y).norm() / y.norm() for x, y in pairs])


def compare(given, count, is_sparse, relu=True):
    (chosen, found), operators = operators_of(ours, given, count, is_sparse, relu)
    index, wanted = by_formula(given, chosen, is_sparse, relu)
    assert torch.equal(chosen.sum(1), given.visible.sum(1).clamp(max=count))
    assert not (chosen & ~given.visible).any()
    worst = index.masked_fill(~chosen, torch.inf).amin(1)
    assert (index.masked_fill(chosen | ~given.visible, -torch.inf).amax(1) <= worst + 1e-5).all()
    assert errors(found, wanted).max() < (1e-5 if given.key.dtype == F32 else 1e-2)
    return {name.rpartition("::")[2] for name in operators}


def in_pieces_of(rows):
    from npu_adapter.ops.dsa_kernels import pieces

    pieces.cut.cache_clear()
    groups = pieces._groups
    return mock.patch.object(
        pieces, "_groups", lambda runs, most, count: groups(runs, min(most, rows), count)
    )


def on_the_kernels():
    from npu_adapter.ops.fallback import fallbacks

    for bounds, rows in (("one", 64), ("one", 4), ("pack", 5), ("zigzag", 7), ("long", 64)):
        for kind in ("sparse", "dense"):
            with in_pieces_of(rows):
                launched = compare(inputs(bounds, BF16), 1024, kind == "sparse")
            assert launched >= {*SHARED, LOSS.format(kind)} and not fallbacks


def in_blocks_of_rows():
    import npu_adapter
    from npu_adapter.ops.dsa_kernels import limits
    from npu_adapter.ops.fallback import fallbacks

    sizes = {"heads": 3, "index_heads": 2, "head": 8, "rope": 4, "latent": 16}
    for bounds, relu in (("one", True), ("pack", False), ("zigzag", True)):
        for is_sparse in (True, False):
            with in_pieces_of(7), mock.patch.object(limits, "SCORES", 64):
                compare(inputs(bounds, F32, **sizes), 3, is_sparse, relu)
        if bounds == "pack":
            npu_adapter.undo("attention")
    assert {name for name, _ in fallbacks} == {*SHARED, *map(LOSS.format, ("sparse", "dense"))}


def each_kernel_falls_back_alone():
    import torch_npu

    from npu_adapter.ops.fallback import fallbacks

    launched = compare(inputs("pack", BF16), 3, is_sparse=True)
    assert {name for name, _ in fallbacks} == BY_COUNT
    assert launched & {*SHARED, *BY_COUNT} == SHARED - BY_COUNT
    lacking = RuntimeError("aclnnX or aclnnXGetWorkspaceSize not in libopapi.so")
    for name in ("npu_dense_lightning_indexer_softmax_lse", "npu_sparse_flash_attention"):
        with mock.patch.object(torch_npu, name, side_effect=lacking) as kernel:
            for _ in range(2):
                assert LOSS.format("dense") in compare(inputs("pack", BF16), 1024, is_sparse=False)
        assert kernel.call_count == 1
        assert (name, "this host's CANN or torch_npu lacks it") in fallbacks


BY_COUNT = {"npu_sparse_flash_attention_grad", LOSS.format("sparse")}


@pytest.mark.parametrize("claim", [on_the_kernels, in_blocks_of_rows, each_kernel_falls_back_alone])
def test_outputs_losses_and_gradients_follow_the_formulas(claim):
    on_npu(claim)


def with_heads_on_two_ranks():
    from npu_adapter.ops.fallback import fallbacks

    for bounds, rows, is_sparse in (("pack", 5, True), ("zigzag", 64, False), ("pack", 5, False)):
        given = inputs(bounds, BF16)
        with in_pieces_of(rows):
            chosen, found = ours(given, 1024, is_sparse, group=dist.group.WORLD)
        wanted = by_formula(given, chosen, is_sparse)[1]
        assert errors([found[1], *found[4:]], [wanted[1], *wanted[4:]]).max() < 1e-2
    assert not fallbacks


@needs_emulator
def test_ranks_with_too_few_heads_for_the_loss_trade_them_for_rows():
    on_npu(with_heads_on_two_ranks, world=2)


def eager_attention(given, query, key, chosen):
    from transformers.models.deepseek_v32.modeling_deepseek_v32 import eager_attention_forward

    module = SimpleNamespace(num_key_value_groups=1, training=False)
    # Each head becomes further queries, so that the keys need no copies.
    mask = torch.zeros(chosen.shape, dtype=query.dtype).masked_fill(~chosen, -torch.inf)
    mask, key = mask.repeat_interleave(query.shape[1], 0)[None, None], key[None, None, :, 0]
    operands = query.flatten(0, 1)[None, None], key, key[..., :512]
    return eager_attention_forward(module, *operands, mask, given.scale)[0].view(given.grad.shape)


def against_bf16(bounds, spread):
    ratios = []
    for is_sparse in (True, False):
        given = inputs(bounds, BF16, spread=spread)
        chosen, found = ours(given, 2048 if bounds == "32k" else 1024, is_sparse)
        if not is_sparse:  # The dense loss starts from the query before its absorption.
            exact = torch.einsum("tnd,ndc->tnc", given.query[..., :128].double(), given.up.double())
            given = SimpleNamespace(**vars(given))
            rounded, given.absorbed = given.absorbed, torch.cat([exact, given.query[..., 128:]], -1)
        wanted = by_formula(given, chosen, is_sparse)[1]
        if not is_sparse:
            given.absorbed = rounded
        attention = functools.partial(eager_attention, given)
        theirs = by_formula(given, chosen, is_sparse, dtype=BF16, attention=attention)[1]
        ratio = errors(found, wanted) / errors(theirs, wanted)
        # The loss is one number, whose error may be nearly zero by chance.
        assert errors(found, wanted)[1] < 2e-3
        ratios += [ratio[0], *ratio[2:]]
    return torch.stack(ratios)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bounds", "spread"),
    [("long", 1), ("long", 6), pytest.param("32k", 3, marks=pytest.mark.long)],
)
def test_bf16_is_as_accurate_as_eager_bf16_code(bounds, spread):
    (ratios,) = on_npu(against_bf16, bounds, spread)
    print(ratios)
    assert ratios.max() <= 1.5
