"""Ulysses attention for models outside Megatron."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from npu_adapter.errors import UnsupportedError
from npu_adapter.parallel.context.order import Order, zigzag
from npu_adapter.parallel.context.ulysses import start_ulysses


class DistributedAttention(torch.nn.Module):
    """Runs a local attention over a sequence that is split among the ranks of a group.

    Args:
        local_attention: Takes query, key and value as ``[batch, sequence, heads, dim]`` and any
            further arguments, and returns that layout. It sees the whole sequence in its true
            order, and this rank's share of the heads.
        group: A process group or a one-dimensional mesh. Without one, calls pass through.
        order: ``"contiguous"`` if rank r holds the r-th part of the sequence, or ``"zigzag"`` if
            it holds chunks r and 2*ranks-1-r, as in Megatron.
    """

    def __init__(
        self,
        local_attention: Callable[..., Tensor],
        group: dist.ProcessGroup | DeviceMesh | None = None,
        *,
        order: Literal["contiguous", "zigzag"] = "contiguous",
    ) -> None:
        super().__init__()
        if order not in ("contiguous", "zigzag"):
            raise UnsupportedError(f"order is {order!r}. Use 'contiguous' or 'zigzag'.")
        self.local_attention, self.order = local_attention, order
        self.set_context_parallel_group(group)

    def set_context_parallel_group(self, group: dist.ProcessGroup | DeviceMesh | None) -> None:
        """Use `group` from the next call on. None turns context parallelism off."""
        if isinstance(group, DeviceMesh) and group.ndim == 1:
            group = group.get_group()
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise UnsupportedError(
                f"{group!r} cannot be a context-parallel group. Pass a process group that this "
                "rank belongs to, or one dimension of a mesh, such as mesh['cp']."
            )
        # A group cannot be copied, but models are. A copy of a function is the same function.
        self._group = lambda: group

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self._group()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Return this rank's part of the result. Further arguments describe the whole sequence."""
        return self.start(query, key, value, *args, **kwargs)()

    def start(
        self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> Callable[[], Tensor]:
        """Send the inputs off without waiting. Call the result to finish as `forward` does."""
        if self.group is None or self.group.size() == 1:
            return lambda: self.local_attention(query, key, value, *args, **kwargs)
        ranks = self.group.size()
        _check_inputs(query, key, value)
        for extra in (*args, *kwargs.values()):
            _check_mask(extra, query, key, ranks)

        def local(*tensors: Tensor) -> Tensor:
            whole = [tensor.transpose(0, 1) for tensor in tensors]
            output = self.local_attention(*whole, *args, **kwargs)
            expected = (*whole[0].shape[:3], value.shape[3])
            if (found := getattr(output, "shape", type(output))) != expected:
                raise UnsupportedError(
                    f"the local attention returned {found}. It must return one tensor "
                    f"[batch, sequence, heads, dim], here {list(expected)}."
                )
            return output.transpose(0, 1)

        finish = start_ulysses(
            query.transpose(0, 1),
            key.transpose(0, 1),
            value.transpose(0, 1),
            self.group,
            self._order_of(query, ranks),
            self._order_of(key, ranks),
        )
        return lambda: finish(local).transpose(0, 1).contiguous()

    def _order_of(self, tensor: Tensor, ranks: int) -> Order | None:
        if self.order == "contiguous":
            return None
        return zigzag((tensor.shape[1] * ranks,), ranks, tensor.device)


def _check_inputs(query: Tensor, key: Tensor, value: Tensor) -> None:
    if not query.dim() == key.dim() == value.dim() == 4 or key.shape[:3] != value.shape[:3]:
        raise UnsupportedError(
            f"query, key and value are {list(query.shape)}, {list(key.shape)} and "
            f"{list(value.shape)}. Pass each as [batch, sequence, heads, dim]."
        )


def _check_mask(extra: Any, query: Tensor, key: Tensor, ranks: int) -> None:
    """Refuse a mask that was cut like the inputs: the local attention might crop or accept it."""
    if not isinstance(extra, Tensor) or extra.dtype != torch.bool or extra.dim() < 2:
        return
    queries, keys = query.shape[1], key.shape[1]
    if (keys > 1 and extra.shape[-1] == keys) or (
        queries > 1 and extra.dim() > 2 and extra.shape[-2] == queries
    ):
        raise UnsupportedError(
            f"the mask {list(extra.shape)} covers only this rank's {queries} tokens. Pass the "
            f"mask of the whole sequence, [..., {queries * ranks}, {keys * ranks}], on every rank."
        )
