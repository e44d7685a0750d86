"""The operators of npu_adapter.ops other than attention."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from npu_adapter.acceptance import plain
from npu_adapter.acceptance.comparison import close, compare, margin, noise, same
from npu_adapter.acceptance.definition import check, expect
from npu_adapter.ops import grad_accumulation as weight_gradient
from npu_adapter.ops import masked_softmax as softmax
from npu_adapter.ops import norm, rope
from npu_adapter.ops import optimizer_step as multi_tensor
from npu_adapter.ops import token_permute as permute
from npu_adapter.ops.fallback import KERNEL_DTYPES
from npu_adapter.ops.grouped_matmul import grouped_matmul as fused_grouped_matmul
from npu_adapter.ops.swiglu import swiglu as fused_swiglu

_LOCAL_SPEC = "Pass --transformer-impl local too: the other spec keeps the adapter's norms."


@check("npu_rms_norm, also with an fp32 weight", "norm", cure=_LOCAL_SPEC)
def rms_norm() -> str:
    # The small rows are those in which epsilon counts.
    x = noise(33, 2, 256) * torch.tensor([1, 0.01])[:, None]
    inputs = {"the input": x, "the weight": noise(256)}
    return margin(
        compare(partial(norm.rms_norm, eps=plain.EPS), plain.rms_norm, inputs),
        compare(
            partial(norm.rms_norm, eps=plain.EPS, zero_centered=True),
            lambda x, weight: plain.rms_norm(x, weight + 1),
            inputs,
        ),
    )


@check("LayerNorm", "norm", cure=_LOCAL_SPEC)
def layer_norm() -> str:
    inputs = {"the input": noise(9, 2, 256) + 3, "the weight": noise(256), "the bias": noise(256)}
    return margin(compare(partial(norm.layer_norm, eps=plain.EPS), plain.layer_norm, inputs))


@check("npu_swiglu, also with a bias and routing weights", "swiglu")
def swiglu() -> str:
    x = {"the input": noise(33, 2, 256)}
    return margin(
        compare(fused_swiglu, plain.swiglu, x),
        compare(
            fused_swiglu,
            lambda x, bias, weights: plain.swiglu(x + bias) * weights,
            {**x, "the bias": noise(256), "the weights": noise(33, 2, 1)},
        ),
    )


@check("npu_rotary_mul, by halves and interleaved", "rope", cure="Pass --no-rope-fusion too.")
def rotary() -> str:
    errors = []
    for interleaved, batch in (False, 1), (False, 2), (True, 1):
        half = noise(33, batch, 1, 32) * 3
        angles = half.repeat_interleave(2, -1) if interleaved else half.repeat(1, 1, 1, 2)
        cos, sin = angles.cos(), angles.sin()
        fused = partial(rope.rotate, cos=cos.to("npu"), sin=sin.to("npu"), interleaved=interleaved)
        reference = partial(plain.rotate, cos=cos, sin=sin, interleaved=interleaved)
        errors.append(compare(fused, reference, {"the input": noise(33, 2, 4, 64)}))
    return margin(*errors)


@check("npu_scaled_masked_softmax", "masked_softmax", cure="Pass --no-masked-softmax-fusion too.")
def masked_softmax() -> str:
    mask = plain.band(64, 96)
    return margin(
        compare(
            partial(softmax.masked_softmax, mask=mask.to("npu"), scale=0.5),
            lambda scores: (scores * 0.5).masked_fill(mask, -torch.inf).softmax(-1),
            {"the scores": noise(2, 4, 64, 96)},
        )
    )


@check(
    "npu_grouped_matmul in training, with an idle expert, on stacked and on separate weights",
    "grouped_matmul",
    cure="Leave out --moe-grouped-gemm too.",
)
def grouped_matmul() -> str:
    counts = [17, 0, 40, 7]

    def reference(x: Tensor, weights: Tensor) -> Tensor:
        return torch.cat([rows @ w for rows, w in zip(x.split(counts), weights, strict=True)])

    def as_linears(x: Tensor, weights: Tensor) -> Tensor:
        return fused_grouped_matmul(x, [w.t().contiguous().t() for w in weights], counts)

    inputs = {"the input": noise(64, 128), "the weights": noise(4, 128, 96)}
    stacked = partial(fused_grouped_matmul, counts=counts)
    return margin(compare(stacked, reference, inputs), compare(as_linears, reference, inputs))


@check("npu_moe_token_permute and npu_moe_token_unpermute", "token_permute")
def token_permute() -> str:
    routing = torch.zeros(33, 8, dtype=torch.bool).scatter(1, noise(33, 8).topk(2).indices, True)
    expert, token = routing.t().nonzero().unbind(1)

    def there(tokens: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        result = permute.permute(tokens, routing.to("npu"), probs, padded=False)
        assert result is not None and result[1] is not None
        same("the order of the rows", permute.token_of_row(result[2]), token)
        return result[0] * result[1][:, None], result[2]

    def rows(tokens: Tensor, probs: Tensor) -> Tensor:
        return tokens[token] * probs[token, expert, None]

    inputs = {"the tokens": noise(33, 128), "the probabilities": noise(33, 8)}
    return margin(
        compare(lambda *x: there(*x)[0], rows, inputs, [torch.bfloat16]),
        compare(
            lambda *x: permute.unpermute(*there(*x)),
            lambda tokens, probs: tokens * (probs * routing).sum(1, keepdim=True),
            inputs,
            [torch.bfloat16],
        ),
    )


@check(
    "weight gradients add up in main_grad",
    "grad_accumulation",
    cure="Pass --no-gradient-accumulation-fusion too.",
)
def grad_accumulation() -> str:
    errors = []
    for dtype in KERNEL_DTYPES:
        for buffer_dtype in dict.fromkeys([dtype, torch.float32]):
            x, dy = noise(64, 96).to(dtype), noise(64, 32).to(dtype)
            before = (noise(32, 96) * 8).to(buffer_dtype)
            # As in Megatron, it is a view into a larger buffer.
            main_grad = before.repeat(2, 1).to("npu")[32:]
            weight_gradient.accumulate(x.to("npu"), dy.to("npu"), main_grad)
            wanted = before.double() + dy.double().t() @ x.double()
            errors.append(close("main_grad", main_grad, wanted, dtype))
    return margin(*errors)


@check("the foreach kernels take norms, scale and copy", "optimizer_step")
def multi_tensor_passes() -> str:
    tensors = [noise(size).to(dtype) for dtype in KERNEL_DTYPES for size in (1, 1000, 70001)]
    on_device = [tensor.to("npu") for tensor in tensors]
    wanted = torch.cat([tensor.double() for tensor in tensors]).norm()[None]
    errors = [close("the norm", multi_tensor.l2_norm(on_device), wanted, torch.float32)]
    multi_tensor.scale_into(on_device, on_device, 0.3)
    copies = [torch.empty_like(tensor, dtype=torch.bfloat16) for tensor in on_device]
    multi_tensor.scale_into(on_device, copies, 1)
    for tensor, scaled, copy in zip(tensors, on_device, copies, strict=True):
        errors.append(close("a scaled tensor", scaled, tensor.double() * 0.3, tensor.dtype))
        errors.append(close("its copy", copy, scaled, torch.bfloat16))
    return margin(*errors)


@check(
    "torch's AdamW takes the steps that it takes on the host",
    cure="No patch replaces this operator. Install the CANN that was released with your torch_npu.",
)
def adam() -> str:
    start, gradients = noise(1000) * 0.1, noise(3, 1000)
    moves = []
    for weight in start.to("npu"), start.double():
        optimizer = torch.optim.AdamW([weight], lr=0.1, weight_decay=0.1)
        for gradient in gradients:
            weight.grad = gradient.to(weight.device, weight.dtype)
            optimizer.step()
        moves.append(weight.cpu().double() - start)
    expect(moves[0].any(), "the weights did not move")
    return margin(close("the update", moves[0], moves[1], torch.float32))
