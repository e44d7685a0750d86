"""Exact float64 reductions. HCCL has none, so the bits are gathered and reduced on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from npu_adapter import torch_compat
from npu_adapter.errors import UnsupportedError
from npu_adapter.patching.in_call import bind

Arguments = dict[str, Any]
Collective = Callable[..., Any]

_REDUCTIONS = {
    "SUM": torch.sum,
    "AVG": torch.mean,
    "PRODUCT": torch.prod,
    "MIN": torch.amin,
    "MAX": torch.amax,
}


def all_reduce(original: Collective, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not _is_float64_on_npu(tensor):
        return original(tensor, *args, **kwargs)
    return _on_host(_all_reduce, original, (tensor, *args), kwargs)


def reduce(original: Collective, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not _is_float64_on_npu(tensor):
        return original(tensor, *args, **kwargs)
    return _on_host(_reduce, original, (tensor, *args), kwargs)


def reduce_scatter_tensor(
    original: Collective, output: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    if not _is_float64_on_npu(output):
        return original(output, *args, **kwargs)
    return _on_host(_reduce_scatter, original, (output, *args), kwargs)


def _is_float64_on_npu(tensor: Any) -> bool:
    return getattr(tensor, "dtype", None) is torch.float64 and getattr(tensor, "is_npu", False)


def _on_host(
    run: Callable[[Arguments], torch.Tensor], original: Collective, args: Any, kwargs: Any
) -> Any:
    call = bind(original, args, kwargs).arguments
    if dist.get_rank(call["group"]) < 0:
        return original(*args, **kwargs)
    with torch.no_grad():
        result = run(call)
    return torch_compat.finished_work([result]) if call["async_op"] else None


def _all_reduce(call: Arguments) -> torch.Tensor:
    return call["tensor"].copy_(_reduced(call["tensor"], call))


def _reduce(call: Arguments) -> torch.Tensor:
    result = _reduced(call["tensor"], call)
    if call["dst"] == dist.get_rank() or call["group_dst"] == dist.get_rank(call["group"]):
        call["tensor"].copy_(result)
    return call["tensor"]


def _reduce_scatter(call: Arguments) -> torch.Tensor:
    output, group = call["output"], call["group"]
    shares = _reduced(call["input"], call).view(dist.get_world_size(group), *output.shape)
    return output.copy_(shares[dist.get_rank(group)])


def _reduced(tensor: torch.Tensor, call: Arguments) -> torch.Tensor:
    matches = (f for name, f in _REDUCTIONS.items() if call["op"] == getattr(dist.ReduceOp, name))
    reduction: Any = next(matches, None)
    if reduction is None:
        raise UnsupportedError(
            f"float64 tensors on an NPU can be reduced by {', '.join(_REDUCTIONS)} only. "
            "Use one of those, or float32."
        )
    ranks = dist.get_world_size(call["group"])
    bits = tensor.cpu().contiguous().view(-1).view(torch.int32).to(tensor.device)
    gathered = [torch.empty_like(bits) for _ in range(ranks)]
    dist.all_gather(gathered, bits, group=call["group"])
    return reduction(torch.cat(gathered).cpu().view(torch.float64).view(ranks, *tensor.shape), 0)
