"""Calls of every kernel of ops/, and faults to plant in the emulator's operators."""

import contextlib
import functools
from unittest import mock

import torch
import torch.distributed as dist

from tests.support import sparse_attention
from tests.support.kernels import BF16, with_gradients

#: Turns normal numbers into a call's operands. Tests of hard inputs replace it.
shaped = {"by": lambda x: x}


def numbers(*shape, dtype=BF16):
    return shaped["by"](torch.randn(shape)).to("npu", dtype).requires_grad_()


def norm(dtype):
    from npu_adapter.ops.norm import rms_norm

    x, weight = numbers(50, 3, 72, dtype=dtype), numbers(72, dtype=dtype)
    return with_gradients(rms_norm(x, weight, 1e-5), x, weight)


def gelu(dtype, approximate="none"):
    x = numbers(90, 40, dtype=dtype)
    return with_gradients(torch.nn.functional.gelu(x.t(), approximate=approximate), x)


def swiglu(dtype, rows=70, width=48):
    from npu_adapter.ops.swiglu import swiglu

    x = numbers(rows, width, dtype=dtype)
    return with_gradients(swiglu(x), x)


def weighted_swiglu(dtype):
    from npu_adapter.ops.swiglu import swiglu

    x, weights = numbers(70, 48, dtype=dtype), numbers(70, 1, dtype=torch.float32)
    return with_gradients(swiglu(x, None, weights), x, weights)


def loss(dtype):
    from npu_adapter.ops.cross_entropy import cross_entropy

    logits = numbers(70, 200)  # Only bf16 has a kernel.
    return with_gradients(cross_entropy(logits, torch.randint(200, [70]).to("npu"), None), logits)


def rope(dtype, interleaved=False):
    from npu_adapter.ops.rope import rotate

    x, angles = numbers(20, 2, 3, 16, dtype=dtype), torch.randn(20, 1, 1, 16).to("npu")
    return with_gradients(rotate(x, angles.cos(), angles.sin(), interleaved), x)


def softmax(dtype):
    from npu_adapter.ops.masked_softmax import masked_softmax

    x, mask = numbers(2, 2, 32, 64, dtype=dtype), (torch.rand(2, 1, 32, 64) < 0.4).to("npu")
    return with_gradients(masked_softmax(x, mask, 0.5), x)


def attention(dtype, packed=False, extra=None, **options):
    from npu_adapter.ops.attention import Options, Packing, attention

    tokens = (100,) if packed else (50, 2)
    leaves = [numbers(*tokens, heads, 16, dtype=dtype) for heads in (4, 2, 2)]
    if packed:
        options["packing"] = Packing((3, 70, 100), (3, 70, 100))
    if extra == "mask":
        hidden = torch.rand(2, 1, 50, 50) < 0.5
        hidden[0, :, 1] = True
        options["mask"] = hidden.to("npu")
    elif extra == "bias":
        options["bias"] = torch.randn(1, 4, 50, 50).to("npu")
    elif extra == "sink":
        leaves.append(numbers(4, dtype=torch.float32))
        options["sink"] = leaves[-1]
    elif extra == "logits":
        options["largest_logits"] = torch.zeros(4, device="npu")
    output = attention(*leaves[:3], Options(0.25, **{"causal": True, **options}))
    largest = [options["largest_logits"]] if extra == "logits" else []
    return with_gradients(output, *leaves) + largest


def ring_step(dtype):
    from npu_adapter.ops import attention

    q, k, v, grad = (numbers(40, 1, 2, 16, dtype=dtype) for _ in range(4))
    options = attention.Options(0.25)
    output, lse, replay = attention.block_forward(q, k, v, options)
    return [output, *attention.block_backward(grad, q, k, v, output, lse + 1, options, replay)]


def ring_merge(dtype, packed=False, width=16, wide=True):
    from npu_adapter.ops.attention import Options, Packing, partial_forward
    from npu_adapter.ops.attention.merge import merge

    q, k, v = (numbers(40, *[2] * (not packed), 2, width, dtype=dtype) for _ in range(3))
    options = Options(0.25, packing=Packing((9, 40), (9, 40)) if packed else None)
    first, second = (partial_forward(q, *pair, options)[0] for pair in ((k, v), (v, k)))
    merged = merge(first._replace(output=first.output.float()) if wide else first, second)
    return [merged.output, merged.lse()]


@torch.no_grad()
def paged(dtype, sink=False):
    from npu_adapter.ops.attention import Options
    from npu_adapter.ops.paged_attention import Requests, paged_attention

    query, (keys, values) = numbers(3, 4, 16, dtype=dtype), numbers(2, 10, 16, 2, 16, dtype=dtype)
    keys[9] = values[9] = torch.nan  # No request has written this block.
    table = torch.randperm(9).view(3, 3).to("npu")
    options = Options(0.25, sink=torch.randn(4).to("npu") + 3 if sink else None)
    return [
        paged_attention(query, keys, values, Requests([1] * 3, [5, 40, 19], table, 16), options)
    ]


def experts(dtype):
    from npu_adapter.ops.grouped_matmul import grouped_matmul

    x, weights = numbers(90, 40, dtype=dtype), [numbers(40, 56, dtype=dtype) for _ in range(4)]
    return with_gradients(grouped_matmul(x, weights, (20, 0, 45, 25)), x, *weights)


@torch.no_grad()
def accumulate(dtype, start=0.0, counts=(30, 0, 45), width=40):
    from npu_adapter.ops.grad_accumulation import accumulate_grouped

    total = torch.full((len(counts), 48, width), start, device="npu")
    x, grad = (numbers(sum(counts), size, dtype=dtype) for size in (width, 48))
    for _ in range(2):
        accumulate_grouped(x, grad, total.unbind(), counts)
    return [total]


def permute(dtype, even=True):
    from npu_adapter.ops import token_permute

    x, probs = numbers(60, 24, dtype=dtype), numbers(60, 6, dtype=dtype)
    scores = torch.rand(60, 6)
    chosen = scores >= scores.topk(2)[0][:, 1:] if even else scores > 0.6
    rows, row_probs, slots = token_permute.permute(x, chosen.to("npu"), probs)
    output = token_permute.unpermute(rows * row_probs[:, None], slots)
    return [rows.detach(), *with_gradients(output, x, probs)]


@torch.no_grad()
def optimizer(dtype):
    """Two steps from no moments, the first without a learning rate, as under warm-up."""
    from npu_adapter.ops import optimizer_step

    weights, grads = ([numbers(n, dtype=dtype).detach() for n in (64, 3001, 128)] for _ in range(2))
    rows = [
        (w, g, torch.zeros_like(w), torch.zeros_like(w))
        for w, g in zip(weights, grads, strict=True)
    ]
    norm = optimizer_step.l2_norm([grad.float() for grad in grads])
    optimizer_step.scale_into(grads, grads, 0.5)
    for step, lr in ((1, 0.0), (2, 0.5)):
        rates = {"lr": lr, "beta1": 0.9, "beta2": 0.95, "eps": 1e-4, "weight_decay": 0.1}
        optimizer_step.adamw(rows, optimizer_step.step_count(step), **rates)
    copies = [torch.zeros_like(weight, dtype=BF16) for weight in weights]
    optimizer_step.scale_into(weights, copies, 1)
    return [norm, *copies, *(tensor for row in rows for tensor in row)]


@torch.no_grad()
def collectives(dtype):
    from npu_adapter.ops.tp_overlap import gather_matmul, matmul_scatter

    x, w = numbers(80, 256, dtype=dtype), numbers(256, 40, dtype=dtype)
    product, gathered = gather_matmul(x, w, dist.group.WORLD, keep=True)
    return [product.flatten(0, -2), gathered, matmul_scatter(x, w, dist.group.WORLD)]


but = functools.partial
CALLS = {
    **{call.__name__: call for call in (norm, gelu, swiglu, rope, softmax, attention, ring_step)},
    **{call.__name__: call for call in (paged, experts, accumulate, permute, optimizer)},
    **{extra: but(attention, extra=extra) for extra in ("mask", "bias", "sink", "logits")},
    "tanh": but(gelu, approximate="tanh"),
    "wide swiglu": but(swiglu, rows=3, width=2**16 + 64),
    "routing weights": weighted_swiglu,
    "loss": loss,
    "interleaved": but(rope, interleaved=True),
    "packed": but(attention, packed=True),
    "packed sink": but(attention, packed=True, extra="sink"),
    "window": but(attention, window=(7, 0)),
    "both ways": but(attention, causal=False),
    "merge": ring_merge,
    "single merge": but(ring_merge, wide=False),
    "packed merge": but(ring_merge, packed=True, width=64),
    "narrow packed merge": but(ring_merge, packed=True),
    "dropout": but(attention, dropout=0.1),
    "paged sink": but(paged, sink=True),
    "onto ones": but(accumulate, start=1.0),
    "uneven": but(permute, even=False),
    "selection": but(sparse_attention.selection, numbers),
    "sparse attention": but(sparse_attention.attention, numbers),
    "sparse loss": but(sparse_attention.loss, numbers, is_sparse=True),
    "dense loss": but(sparse_attention.loss, numbers, is_sparse=False),
}


def result_changed(change, index=None):
    """A fault that alters one result in place. `index` is None for an operator with one."""

    def fault(kernel, *args, **kwargs):
        results = kernel(*args, **kwargs)
        change(results if index is None else results[index])
        return results

    return fault


def scaled(index=None):
    return result_changed(lambda x: x.mul_(1.05), index)


def last_row_dropped(index=None):
    return result_changed(lambda x: x[-1].zero_(), index)


def last_column_dropped(index=None):
    return result_changed(lambda x: x[..., -1].zero_(), index)


def stale(index=None):
    """What other memory held."""
    return result_changed(lambda x: x.copy_(x.flip(0).float().cos()), index)


def called_with(change=lambda *args: args, **keywords):
    return lambda kernel, *args, **kwargs: kernel(*change(*args), **kwargs | keywords)


def stride_cut_to_16_bits(x, *others):
    return x.as_strided(x.shape, (x.stride(0) % 2**16, 1)).contiguous(), *others


def idle_expert_unzeroed(kernel, x, weights, **options):
    results = kernel(x, weights, **options)
    if options["group_type"] == 2:
        results[0][1] = 0.01
    return results


def total_overwritten(kernel, total, *others):
    return kernel(total.zero_(), *others)


def moments_forgotten(kernel, weights, grads, means, *others, **options):
    return kernel(weights, grads, [mean.zero_() for mean in means], *others, **options)


def last_tensor_skipped(kernel, *lists, **options):
    """Only in a list of several."""
    shorter = (x[:-1] if isinstance(x, list) and len(x) > 1 else x for x in lists)
    return kernel(*shorter, **options)


def tails_skipped(kernel, *lists, **options):
    def aligned(x):
        return x[: len(x) // 8 * 8] if x.is_floating_point() else x

    return kernel(*([*map(aligned, x)] if isinstance(x, list) else x for x in lists), **options)


def other_dropout_mask(kernel, *args, **options):
    return kernel(*args, **options | {"offset": options["offset"] + 4})


def blocks_in_order(kernel, *args, **options):
    table = options["block_table"]
    return kernel(*args, **options | {"block_table": table.float().sort(1)[0].int()})


def unwritten_block_read(kernel, *args, **options):
    return kernel(*args, **options | {"block_table": torch.full_like(options["block_table"], 9)})


def keys_lost_in_long_calls(kernel, query, *others, **options):
    results = kernel(query, *others, **options)
    results[1].mul_(len(query) <= 8)
    return results


def mask_ignored(x, *others):
    return x, *(torch.zeros_like(m) if getattr(m, "dtype", 0) == torch.bool else m for m in others)


ATTENTION, ADD, PAGED = (
    "npu_fusion_attention",
    "npu_grouped_matmul_add_",
    "npu_fused_infer_attention_score",
)
BY_MAP, SOFTMAX = "npu_moe_token_permute_with_routing_map", "npu_scaled_masked_softmax"
MERGE = "npu_ring_attention_update"
WEIGHTS, LOSS = "npu_moe_token_unpermute_grad", "npu_fused_cross_entropy_loss_with_max_sum"
INDEXER, SPARSE = "npu_lightning_indexer", "npu_sparse_flash_attention"
SPARSE_LOSS, DENSE_LOSS = (f"npu_{k}_lightning_indexer_grad_kl_loss" for k in ("sparse", "dense"))
#: By operator and description: the call that meets the fault, and the fault.
FAULTS = {
    ("npu_rms_norm", "5%"): ("norm", scaled(0)),
    ("npu_rms_norm", "rstd of 5%"): ("norm", scaled(1)),
    ("npu_rms_norm", "last row"): ("norm", last_row_dropped(0)),
    ("npu_rms_norm_backward", "last column"): ("norm", last_column_dropped(0)),
    ("npu_rms_norm_backward", "5% for gamma"): ("norm", scaled(1)),
    ("npu_gelu", "tanh form"): ("gelu", called_with(approximate="tanh")),
    ("npu_gelu", "last row"): ("tanh", last_row_dropped()),
    ("npu_gelu_backward", "5%"): ("gelu", scaled()),
    ("npu_swiglu", "stride"): ("wide swiglu", called_with(stride_cut_to_16_bits)),
    ("npu_swiglu", "NaN"): ("swiglu", result_changed(lambda x: x[0].fill_(torch.nan))),
    ("npu_swiglu_backward", "stale"): ("swiglu", stale()),
    (WEIGHTS, "last row"): ("routing weights", last_row_dropped(0)),
    (WEIGHTS, "5% for the weights"): ("routing weights", scaled(1)),
    (LOSS, "last column"): ("loss", last_column_dropped(1)),
    (LOSS, "5%"): ("loss", scaled(1)),
    ("npu_rotary_mul", "halves"): ("interleaved", called_with(lambda *a: (*a[:3], "half"))),
    ("npu_rotary_mul_backward", "5%"): ("rope", scaled(0)),
    (SOFTMAX, "mask"): ("softmax", called_with(mask_ignored)),
    (f"{SOFTMAX}_backward", "5%"): ("softmax", scaled()),
    (ATTENTION, "5%"): ("both ways", scaled(0)),
    (ATTENTION, "scale of 5%"): ("attention", called_with(scale=0.2625)),
    (ATTENTION, "causality"): ("attention", called_with(atten_mask=None)),
    (ATTENTION, "mask"): ("mask", called_with(atten_mask=None)),
    (ATTENTION, "window"): ("window", called_with(pre_tockens=8)),
    (ATTENTION, "bias"): ("bias", called_with(pse=None)),
    (ATTENTION, "sink"): ("sink", called_with(sink=None)),
    (ATTENTION, "sums of 5%"): ("logits", scaled(2)),
    (ATTENTION, "one pack"): ("packed", called_with(actual_seq_qlen=[100], actual_seq_kvlen=[100])),
    (ATTENTION, "last row of a block"): ("ring_step", last_row_dropped(0)),
    (ATTENTION, "no dropout"): ("dropout", called_with(keep_prob=1.0)),
    (ATTENTION, "5% with dropout"): ("dropout", scaled(0)),
    (f"{ATTENTION}_grad", "5% for queries"): ("attention", scaled(0)),
    (f"{ATTENTION}_grad", "5% for keys"): ("packed", scaled(1)),
    (f"{ATTENTION}_grad", "last value"): ("ring_step", last_row_dropped(2)),
    (f"{ATTENTION}_grad", "5% for the sink"): ("packed sink", scaled(4)),
    (f"{ATTENTION}_grad", "mask"): ("mask", called_with(atten_mask=None)),
    (MERGE, "5%"): ("merge", scaled(0)),
    (MERGE, "last row"): ("single merge", last_row_dropped(0)),
    (MERGE, "sums of 5%"): ("narrow packed merge", scaled(2)),
    (MERGE, "order of statistics"): ("packed merge", called_with(input_softmax_layout="TND")),
    (PAGED, "5%"): ("paged", scaled(0)),
    (PAGED, "table"): ("paged", blocks_in_order),
    (PAGED, "unwritten block"): ("paged", unwritten_block_read),
    (PAGED, "lse of 5%"): ("paged sink", scaled(1)),
    (INDEXER, "worst keys"): ("selection", called_with(lambda q, k, w: (q, k, -w))),
    (INDEXER, "causality"): ("selection", called_with(sparse_mode=0)),
    (INDEXER, "a key twice"): ("selection", result_changed(lambda x: x[-1].fill_(x[-1, 0, 0]), 0)),
    (SPARSE, "5%"): ("sparse attention", scaled(0)),
    (SPARSE, "sums of 5%"): ("sparse attention", scaled(2)),
    (SPARSE, "last row"): ("sparse attention", last_row_dropped(0)),
    (f"{SPARSE}_grad", "5% for queries"): ("sparse attention", scaled(0)),
    (f"{SPARSE}_grad", "last key"): ("sparse attention", last_row_dropped(1)),
    (f"{SPARSE}_grad", "5% for values"): ("sparse attention", scaled(2)),
    (f"{SPARSE}_grad", "stale RoPE"): ("sparse attention", stale(4)),
    (SPARSE_LOSS, "10% for queries"): ("sparse loss", result_changed(lambda x: x.mul_(1.1), 0)),
    (SPARSE_LOSS, "keys of a long call"): ("sparse loss", keys_lost_in_long_calls),
    (SPARSE_LOSS, "a mean"): ("sparse loss", result_changed(lambda x: x.div_(4), 3)),
    (DENSE_LOSS, "last key"): ("dense loss", last_row_dropped(1)),
    (DENSE_LOSS, "stale weights"): ("dense loss", stale(2)),
    ("npu_dense_lightning_indexer_softmax_lse", "sums of 5%"): ("dense loss", scaled(1)),
    ("npu_grouped_matmul", "5%"): ("experts", scaled(0)),
    ("npu_grouped_matmul", "last column"): ("experts", last_column_dropped(0)),
    ("npu_grouped_matmul", "idle expert"): ("experts", idle_expert_unzeroed),
    (ADD, "overwritten"): ("accumulate", total_overwritten),
    (ADD, "5%"): ("accumulate", called_with(lambda t, dy, *rest: (t, dy * 1.05, *rest))),
    (ADD, "last tokens"): ("onto ones", called_with(lambda *a: (*a[:3], a[3].clamp(max=72)))),
    (BY_MAP, "last row"): ("permute", last_row_dropped(0)),
    (BY_MAP, "stale probabilities"): ("permute", stale(1)),
    (BY_MAP, "index"): ("permute", result_changed(lambda x: x.copy_(x.roll(2)), 2)),
    (f"{BY_MAP}_grad", "5%"): ("permute", scaled(0)),
    (f"{BY_MAP}_grad", "last token"): ("permute", last_row_dropped(1)),
    ("npu_moe_token_permute", "stale"): ("uneven", stale(0)),
    ("npu_moe_token_unpermute", "5%"): ("uneven", scaled()),
    ("_fused_adamw_", "rate of 5%"): (
        "optimizer",
        lambda k, *a, **o: k(*a, **o | {"lr": o["lr"] * 1.05}),
    ),
    ("_fused_adamw_", "no decay"): ("optimizer", called_with(weight_decay=0.0)),
    ("_fused_adamw_", "moments"): ("optimizer", moments_forgotten),
    ("_fused_adamw_", "last tensor"): ("optimizer", last_tensor_skipped),
    ("_foreach_norm", "5%"): ("optimizer", scaled(-1)),
    ("_foreach_mul_", "tails"): ("optimizer", tails_skipped),
    ("_foreach_copy_", "last tensor"): ("optimizer", last_tensor_skipped),
}


@contextlib.contextmanager
def planted(operator, fault):
    """The emulated operator has the fault, and the guard has met no kernel. Yields the alarms."""
    import torch_npu

    from npu_adapter.ops import guard

    owners = [torch_npu, torch.ops.npu] if operator.startswith("npu_") else [torch]
    faulty = functools.partial(fault, getattr(owners[0], operator))
    faulty.default = getattr(faulty.args[0], "default", None)  # The emulator reads its schema.
    with contextlib.ExitStack() as stack:
        for owner in owners:
            stack.enter_context(mock.patch.object(owner, operator, faulty))
        stack.enter_context(mock.patch.dict(guard.verdicts, clear=True))
        stack.enter_context(mock.patch.object(guard.peers, "wrong_kinds", set()))
        yield stack.enter_context(mock.patch.object(guard, "alarms", []))
