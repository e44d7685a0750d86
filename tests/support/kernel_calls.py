"""Calls of every kernel of ops/."""

import functools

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
