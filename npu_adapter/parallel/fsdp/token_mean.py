"""A mean over a part of the sequence weighs its tokens by how many labels that part has."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from npu_adapter.patching.in_call import bind


class MeanOverAllTokens(TorchFunctionMode):
    """Divides a mean loss by the ranks' mean number of labels. The mean over the ranks, which FSDP2
    takes, is then the mean over the whole sequence."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not functional.cross_entropy and func is not functional.nll_loss:
            return func(*args, **kwargs)
        given = bind(func, args, kwargs).arguments
        target, weight = given["target"], given["weight"]
        is_legacy = given["size_average"] is not None or given["reduce"] is not None
        # With probabilities for targets, no token is ignored.
        if given["reduction"] != "mean" or is_legacy or target.is_floating_point():
            return func(*args, **kwargs)
        counted = target != given["ignore_index"]
        count = (counted if weight is None else weight[target * counted] * counted).float().sum()
        dist.all_reduce(count, group=self._group)
        if given["input"].dtype == torch.float16:  # Its sum over the tokens would overflow.
            given |= {n: given[n].float() for n in ("input", "weight") if given[n] is not None}
        total = func(**{**given, "reduction": "sum"})
        count /= self._group.size()
        if isinstance(total, DTensor):
            count = DTensor.from_local(count, total.device_mesh, run_check=False)
        return total / count
