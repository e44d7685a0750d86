"""Batched sends and receives that work from any card."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from npu_adapter import torch_compat


def batch_isend_irecv(original: Callable[..., Any], p2p_op_list: list[dist.P2POp]) -> Any:
    """Hand the list to HCCL in one call, as torch_npu itself does before CANN 9.

    Every rank does, whatever its card: nothing says that HCCL's two routes can meet each other.
    """
    backend = _hccl_backend(p2p_op_list)
    if backend is None:
        return original(p2p_op_list)
    tensors = [op.tensor for op in p2p_op_list]
    # This call checks nothing, and would move a strided tensor's memory as if it were dense.
    if not all(t.device == tensors[0].device and t.is_contiguous() for t in tensors):
        raise RuntimeError("Tensors in batch_isend_irecv must be contiguous, and on one device.")
    kinds = [op.op.__name__ for op in p2p_op_list]
    for earlier in list(_Transfers.abandoned):
        if earlier.is_completed():
            _Transfers.abandoned.pop(earlier, None)
    work = backend.batch_isend_irecv(kinds, tensors, [op.group_peer for op in p2p_op_list])
    return [_Transfers(work, tensors)]


class _Transfers:
    """A batch's work, which keeps the tensors' memory until it is waited for or is over.

    torch_npu 2.10.0 guards only the first tensor of a batch. The memory of another that the caller
    drops could be given out again while HCCL still uses it.
    """

    #: The memory of batches that nobody can wait for any more. A later batch frees it.
    abandoned: ClassVar[dict[dist.Work, list[torch.UntypedStorage]]] = {}

    def __init__(self, work: dist.Work, tensors: list[torch.Tensor]) -> None:
        self._work, self._memory = work, [tensor.untyped_storage() for tensor in tensors]

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        is_over = self._work.wait(*args, **kwargs)
        self._memory = []
        return is_over

    def __del__(self) -> None:
        if self._memory:
            self.abandoned[self._work] = self._memory

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _hccl_backend(ops: Any) -> Any:
    """None for another backend, and for a malformed list, which torch refuses in its own words."""
    if not (isinstance(ops, list) and ops and all(isinstance(op, dist.P2POp) for op in ops)):
        return None
    group, device = ops[0].group, ops[0].tensor.device
    if device.type != "npu" or any(op.group != group for op in ops):
        return None
    backend = torch_compat.backend_of(group, device)
    return backend if hasattr(backend, "batch_isend_irecv") else None
