"""Moves flat host tensors between the ranks of a group, through Gloo."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.emulator.operators.definition import require

_UNUSED_TAG = 1
# Single transfers have a communicator for each pair of ranks. Batched ones use the group's.
_BATCHED_TAG, _SINGLE_TAG = 0, 2


class Posted(NamedTuple):
    """A transfer under way, and the buffers that hold its results once ``request`` is done."""

    request: Any
    buffers: Sequence[Tensor]


class Wire:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank, self.size = rank, size
        self.gloo: Any = _connect(store, rank, size, timeout) if size > 1 else None

    def reduce(self, data: Tensor, op: Any) -> Posted:
        if self.gloo is None:
            return Posted(None, [data])
        if data.dtype in (torch.bool, torch.uint8, torch.int16):
            data = data.int()
        return Posted(self.gloo.allreduce([data], op), [data])

    def broadcast(self, data: Tensor, root: int) -> Posted:
        return Posted(self.gloo and self.gloo.broadcast(_bytes(data), root), [data])

    def exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[int]) -> Posted:
        """Send one tensor to each rank, and receive the given number of elements from each."""
        require(
            outgoing[self.rank].numel() == incoming[self.rank],
            "This rank's share has different sizes in the input and in the output",
        )
        if self.gloo is None:
            return Posted(None, outgoing)
        sent = torch.cat([_bytes(tensor) for tensor in outgoing])
        received = outgoing[0].new_empty(sum(incoming))
        request = self.gloo.alltoall_base(
            _bytes(received),
            sent,
            [count * received.itemsize for count in incoming],
            [tensor.nbytes for tensor in outgoing],
        )
        return Posted(request, received.split(list(incoming)))

    def send(self, data: Tensor, peer: int, turn: int) -> Posted:
        """`turn` travels with the data. It is 0 in a batch."""
        self._check_peer(peer)
        message = torch.cat([_bytes(torch.tensor([turn], device="cpu")), _bytes(data)])
        return Posted(self.gloo.send([message], peer, _SINGLE_TAG if turn else _BATCHED_TAG), [])

    def recv(self, data: Tensor, peer: int, turn: int) -> Posted:
        """The buffers are the data, and the sender's turn."""
        self._check_peer(peer)
        message = data.new_empty(8 + data.nbytes, dtype=torch.uint8)
        request = self.gloo.recv([message], peer, _SINGLE_TAG if turn else _BATCHED_TAG)
        return Posted(request, [message[8:].view(data.dtype), message[:8].view(torch.int64)])

    def set_timeout(self, timeout: timedelta) -> None:
        if self.gloo is not None:
            self.gloo._set_default_timeout(timeout)

    def cut(self) -> None:
        """Fail whatever is under way, here and at the peers."""
        # Gloo has no abort, but closes every connection when a receive times out.
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                never_sent = torch.empty(1, device="cpu")
                self.gloo.recv([never_sent], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _check_peer(self, peer: int) -> None:
        require(0 <= peer < self.size and peer != self.rank, f"Invalid peer rank {peer}")


def _bytes(data: Tensor) -> Tensor:
    return data.view(torch.uint8) if data.numel() else data.new_empty(0, dtype=torch.uint8)


def _connect(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    if os.environ.get("GLOO_SOCKET_IFNAME") or _spans_hosts():
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname="127.0.0.1")]
    options._threads = 1
    options._timeout = timeout
    return gloo(store, rank, size, options)


def _spans_hosts() -> bool:
    local, world = os.environ.get("LOCAL_WORLD_SIZE"), os.environ.get("WORLD_SIZE")
    on_loopback = os.environ.get("MASTER_ADDR", "localhost").startswith(
        ("localhost", "127.", "::1")
    )
    return bool(local and world and local != world and not on_loopback)
