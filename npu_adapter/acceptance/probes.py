"""What no document settles and the adapter therefore steps around. No answer here is a failure.

These call torch_npu's kernels directly, because npu_adapter.ops keeps exactly this input from them.
"""

from __future__ import annotations

import os
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor
from torch.nn import functional

from npu_adapter.acceptance import plain
from npu_adapter.acceptance.collectives import own, shares
from npu_adapter.acceptance.comparison import close, compare, noise, same
from npu_adapter.acceptance.definition import check, expect
from npu_adapter.ops.attention import Options, attention

_probe = partial(check, relied_on=False)
_BF16 = torch.bfloat16


def _half(*shape: int) -> tuple[Tensor, Tensor]:
    """The same bf16 numbers on the device, and in float64 on the host."""
    x = noise(*shape).bfloat16()
    return x.to("npu"), x.double()


@_probe("attention gives zeros for a query that sees no key")
def empty_rows() -> None:
    x, _ = _half(32, 1, 2, 64)
    hidden = (torch.arange(32) < 4)[:, None].repeat(1, 32).to("npu")
    rows = attention(x, x, x, Options(0.125, mask=hidden))[:4]
    same("those rows", rows, torch.zeros_like(rows))


@_probe("attention broadcasts a [b, 1, 1, s] mask itself")
def broadcast_mask() -> None:
    x, on_host = _half(32, 2, 2, 64)
    hidden, folded = (torch.arange(32) > 20).repeat(2, 1, 1, 1), x.flatten(2)
    got = torch_npu.npu_fusion_attention(
        folded, folded, folded, 2, "SBH", atten_mask=hidden.to("npu"), scale=0.125, sparse_mode=1
    )[0]
    close("the result", got, plain.attention(on_host, on_host, on_host, hidden).flatten(2), _BF16)


def _packed(x: Tensor, ends: list[int], **options: Any) -> Any:
    return torch_npu.npu_fusion_attention(
        x, x, x, 2, "TND", scale=0.125, actual_seq_qlen=ends, actual_seq_kvlen=ends, **options
    )


@_probe("packed attention takes an empty sequence")
def empty_sequence() -> None:
    x, _ = _half(32, 2, 64)
    close("the result", _packed(x, [0, 12, 32])[0], _packed(x, [12, 32])[0], _BF16)


@_probe('softmax_layout="TND" gives packed statistics in token order')
def statistics_by_token() -> None:
    x, on_host = _half(32, 2, 64)
    _, highest, total, *_ = _packed(x, [32], softmax_layout="TND")
    wanted = (torch.einsum("qnd,knd->qnk", on_host, on_host) * 0.125).logsumexp(-1)
    close("the log-sum-exp", (highest + total.log())[..., 0], wanted, _BF16)


@_probe("npu_rms_norm rounds once, after the weight")
def rms_norm_rounding() -> None:
    (x, x_on_host), (weight, weight_on_host) = _half(64, 256), _half(256)
    got = torch_npu.npu_rms_norm(x, weight, plain.EPS)[0].cpu()
    share = (got == plain.rms_norm(x_on_host, weight_on_host).bfloat16()).float().mean()
    expect(share > 0.99, f"{share:.0%} of the results are the nearest bf16 number")


@_probe("LayerNorm takes bf16 input with fp32 weights")
def mixed_layer_norm() -> None:
    (x, on_host), weight, bias = _half(8, 256), noise(256), noise(256)
    got = functional.layer_norm(x, [256], weight.to("npu"), bias.to("npu"), plain.EPS)
    close("the result", got, plain.layer_norm(on_host, weight, bias), _BF16)


@_probe("npu_swiglu takes strided input")
def strided_swiglu() -> None:
    x, on_host = _half(128, 32)
    close("the result", torch_npu.npu_swiglu(x.t(), -1), plain.swiglu(on_host.t()), _BF16)


@_probe("npu_rotary_mul takes cos and sin above 1, as YaRN scales them")
def scaled_angles() -> None:
    (x, on_host), angles = _half(32, 1, 2, 64), noise(32, 1, 1, 64)
    cos, sin = (1.5 * angles.cos()).bfloat16(), (1.5 * angles.sin()).bfloat16()
    got = torch_npu.npu_rotary_mul(x, cos.to("npu"), sin.to("npu"), "half")
    close("the result", got, plain.rotate(on_host, cos, sin), _BF16)


@_probe("npu_scaled_masked_softmax takes lengths that are multiples of 16")
def short_softmax() -> None:
    (x, on_host), hidden = _half(1, 2, 48, 48), plain.band(48, 48)[None, None]
    got = torch_npu.npu_scaled_masked_softmax(x, hidden.to("npu"), 1.0, False)
    close("the result", got, on_host.masked_fill(hidden, -torch.inf).softmax(-1), _BF16)


@_probe("npu_grouped_matmul writes zeros as the gradient of an idle expert")
def idle_expert() -> None:
    x, ends = _half(32, 64)[0], torch.tensor([16, 16, 32]).to("npu")
    # Freed at once, so that the result is likely to get memory that is not zero by chance.
    torch.ones(3, 64, 64, dtype=_BF16, device="npu")
    got = torch_npu.npu_grouped_matmul(
        [x.t()], [x], group_list=ends, split_item=3, group_type=2, group_list_type=0
    )[0][1]
    same("that gradient", got, torch.zeros_like(got))


@_probe("the token permutation takes fp16 and fp32")
def permute_dtypes() -> None:
    experts = noise(32, 8).topk(2).indices.to("npu")

    def there_and_back(tokens: Tensor) -> Tensor:
        rows, index = torch_npu.npu_moe_token_permute(tokens, experts)
        return torch_npu.npu_moe_token_unpermute(rows, index, rows.new_ones(32, 2))

    inputs = {"the tokens": noise(32, 128)}
    compare(there_and_back, lambda tokens: 2 * tokens, inputs, [torch.float16, torch.float32])


@_probe("the token permutation pads to a capacity")
def padded_permute() -> None:
    tokens, chosen = _half(32, 128)[0], noise(4, 32).topk(8).indices
    rows = torch_npu.npu_moe_token_permute(tokens, chosen.to("npu"), padded_mode=True)[0]
    same("the rows", rows, tokens.cpu()[chosen.flatten()])


@_probe("a bf16 matmul can give an fp32 result")
def wide_matmul() -> None:
    x, on_host = _half(64, 64)
    got = torch.addmm(torch.ones(64, 64, device="npu"), x, x, out_dtype=torch.float32)
    close("the result", got, 1 + on_host @ on_host, torch.float32)


@_probe("the device adds and multiplies in float64")
def float64_arithmetic() -> None:
    x = 1e9 + torch.arange(8, dtype=torch.float64) / 1024
    on_device = x.to("npu")
    same("the result", on_device * 2 + on_device, x * 3)


@_probe("a forked child can read pinned memory")
def pinned_after_fork() -> None:
    pinned = torch.arange(8, device="npu").to("cpu", non_blocking=True)
    torch_npu.npu.synchronize()
    if not (child := os.fork()):
        try:
            os._exit(pinned.tolist() != list(range(8)))
        finally:
            os._exit(2)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    expect(not status, f"the child ended with status {status}")


@_probe("a device tensor can be exported to another process")
def shared_tensor() -> None:
    ForkingPickler.dumps(torch.ones(8, device="npu"))


@_probe("HCCL reduces float64 itself", ranks=2)
def hccl_float64() -> None:
    dist.distributed_c10d.all_reduce(tensor := own(torch.float64))  # Past the hccl patch.
    same("the sum", tensor, shares(torch.float64).sum(0))


@_probe("HCCL multiplies in bf16", ranks=2)
def hccl_product() -> None:
    tensor = torch.full([8], 3.0 if dist.get_rank() < 2 else 1.0, dtype=_BF16, device="npu")
    dist.all_reduce(tensor, dist.ReduceOp.PRODUCT)
    same("the product", tensor, torch.full([8], 9.0, dtype=_BF16))


@_probe("this CANN has the group calls that coalescing with device= needs", ranks=2)
def hccl_group_calls() -> None:
    tensors = [own(torch.float32), own(torch.float32)]
    with dist._coalescing_manager(dist.group.WORLD, tensors[0].device, async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    same("the sums", torch.stack(tensors), shares(torch.float32).sum(0).expand(2, -1))


# Last, since it leaves ranks on a card that is not theirs.
@_probe("two ranks can share one card", ranks=2, seconds=30)
def shared_card() -> None:
    group = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        expect(os.environ.get("LOCAL_WORLD_SIZE") != "1", "not tried: each rank has its own node")
        torch_npu.npu.set_device(0)
        dist.all_reduce(tensor := torch.ones(8, device="npu"), group=group)
        same("the sum", tensor, torch.full([8], 2.0))
