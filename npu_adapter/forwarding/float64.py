"""Exact float64 reductions. HCCL has none, so the bits are gathered and reduced on the host."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from npu_adapter.errors import UnsupportedError

Arguments = dict[str, Any]

_REDUCTIONS = {
    "SUM": torch.sum,
    "AVG": torch.mean,
    "PRODUCT": torch.prod,
    "MIN": torch.amin,
    "MAX": torch.amax,
}


def exact_all_reduce(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(call: Arguments) -> torch.Tensor:
        return call["tensor"].copy_(_reduced(call["tensor"], call))

    return _for_float64(original, run)


def exact_reduce(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(call: Arguments) -> torch.Tensor:
        result = _reduced(call["tensor"], call)
        if call["dst"] == dist.get_rank() or call["group_dst"] == dist.get_rank(call["group"]):
            call["tensor"].copy_(result)
        return call["tensor"]

    return _for_float64(original, run)


def exact_reduce_scatter(original: Callable[..., Any]) -> Callable[..., Any]:
    def run(call: Arguments) -> torch.Tensor:
        output, group = call["output"], call["group"]
        shares = _reduced(call["input"], call).view(dist.get_world_size(group), *output.shape)
        return output.copy_(shares[dist.get_rank(group)])

    return _for_float64(original, run)


def _for_float64(
    original: Callable[..., Any], run: Callable[[Arguments], torch.Tensor]
) -> Callable[..., Any]:
    signature = inspect.signature(original)
    first = next(iter(signature.parameters))

    @functools.wraps(original)
    def collective(*args: Any, **kwargs: Any) -> Any:
        tensor = args[0] if args else kwargs.get(first)
        if not (
            getattr(tensor, "dtype", None) is torch.float64 and getattr(tensor, "is_npu", False)
        ):
            return original(*args, **kwargs)
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()
        if dist.get_rank(call.arguments["group"]) < 0:
            return original(*args, **kwargs)
        with torch.no_grad():
            result = run(call.arguments)
        return _finished(result) if call.arguments["async_op"] else None

    return collective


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


def _finished(result: torch.Tensor) -> Any:
    future: Any = torch.futures.Future()
    future.set_result([result])
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]
