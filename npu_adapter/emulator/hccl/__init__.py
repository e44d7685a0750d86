"""The ``hccl`` backend: HCCL's limits and ordering, with Gloo as the wire."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from npu_adapter.emulator.hccl import replaced
from npu_adapter.emulator.hccl.group import Group
from npu_adapter.emulator.hccl.work import finish_all
from npu_adapter.emulator.native import runtime

__all__ = ["ProcessGroupHCCL", "finish_all", "install"]

ProcessGroupHCCL = runtime.ProcessGroupHCCL
#: A run on shapes alone has another.
group_type: Any = Group
_construct = ProcessGroupHCCL.__init__


def install() -> None:
    ProcessGroupHCCL.__init__ = _init
    ProcessGroupHCCL.options = property(lambda self: self._group.options)
    ProcessGroupHCCL.get_hccl_comm_name = _communicator_name
    ProcessGroupHCCL.abort_hccl_comm = lambda self, reason: self._group.abort(reason)
    ProcessGroupHCCL._set_default_timeout = lambda self, timeout: self._group.set_timeout(timeout)
    ProcessGroupHCCL.batch_isend_irecv = _batch_isend_irecv
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
    for name in replaced.__all__:
        for module in (dist, dist.distributed_c10d):
            setattr(module, name, getattr(replaced, name))


def _init(self: Any, store: dist.Store, rank: int, size: int, timeout: Any = None) -> None:
    """The last argument is a timeout or an ``Options``, as in the real class's two forms."""
    options = timeout
    if not isinstance(options, ProcessGroupHCCL.Options):
        options = ProcessGroupHCCL.Options()
        options._timeout = timedelta(minutes=30) if timeout is None else timeout
    _construct(self, rank, size, group_type(store, rank, size, options))


def _communicator_name(self: Any, rank: int, **_: Any) -> str:
    from npu_adapter.emulator.operators.tp_overlap import communicators

    name = self._group.options.group_id
    communicators[name] = self._group
    return name


def _batch_isend_irecv(self: Any, kinds: list[str], tensors: list, peers: list[int]) -> dist.Work:
    return runtime.as_work(self._group.batch(kinds, tensors, peers))


def _create(request: Any, options: Any) -> Any:
    if not isinstance(options, ProcessGroupHCCL.Options):
        options = ProcessGroupHCCL.Options()
    options.is_high_priority_stream = False
    options._timeout = request.timeout
    options.global_ranks_in_group = request.global_ranks_in_group
    options.group_id = request.group_id
    return ProcessGroupHCCL(request.store, request.group_rank, request.group_size, options)
