"""The collectives of one hccl group. csrc/process_group.h forwards torch's calls here."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.emulator import flights
from npu_adapter.emulator.accounting import record_collective
from npu_adapter.emulator.hccl.limits import (
    MOVED,
    REDUCED,
    SCATTER_REDUCED,
    check,
    check_reduction,
    only,
)
from npu_adapter.emulator.hccl.timeouts import WatchdogExit, limits, waits_block
from npu_adapter.emulator.hccl.wire import Posted, Wire
from npu_adapter.emulator.hccl.work import Batch, Work, overlap, unfinished
from npu_adapter.emulator.native import runtime
from npu_adapter.emulator.operators.definition import require

Tensors = Sequence[Tensor]


def _collective(method: Callable[..., Work | Batch]) -> Callable[..., Work | Batch]:
    """Hide the host's work from the caller's modes, and take part in coalescing."""

    @functools.wraps(method)
    def call(self: Group, *args: Any) -> Work | Batch:
        require(self._closed is None, f"The HCCL communicator {self._closed}")
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            work = method(self, *args)
        self._calls += 1
        if self._coalesced is not None:
            self._coalesced.append(work)
        elif args and getattr(args[-1], "asyncOp", None) is False:
            work.wait()
        return work

    return call


class Group:
    wire_type: Any = Wire

    def __init__(self, store: dist.Store, rank: int, size: int, options: Any) -> None:
        self.rank, self.size, self.options = rank, size, options
        self._wire = self.wire_type(store, rank, size, options._timeout)
        self._coalesced: list[Work | Batch] | None = None
        self._closed: str | None = None
        self._calls = 0
        self._limits, self._waits_block, self._is_linked = limits(), waits_block(), False
        self._is_batching = False
        self._turns: Counter[int] = Counter()
        self.latest: flights.Flight | None = None

    @contextlib.contextmanager
    def waiting(self, asked: timedelta) -> Iterator[timedelta]:
        """Yield how long a wait for the peers may take, and treat its failure as a card does."""
        limit = self._limits.collective if self._is_linked else self._limits.link
        try:
            yield min(asked or self.options._timeout, limit)
        except RuntimeError as error:
            if self._waits_block or self._closed:
                raise
            variable = "HCCL_EXEC_TIMEOUT" if self._is_linked else "HCCL_CONNECT_TIMEOUT"
            raise WatchdogExit(
                f"An HCCL collective failed: {error}\nA peer is gone, or did not take part within "
                f"the group's timeout or {variable}. On a card this ends the process."
            ) from None
        self._is_linked = True

    def check_coalescing_card(self) -> None:
        """torch_npu opens HCCL's group call in the launch thread of the card that it guesses."""
        if os.environ.get("TASK_QUEUE_ENABLE") == "0":
            return
        rank = (self.options.global_ranks_in_group or range(self.size))[self.rank]
        guessed, card = rank % runtime.runtime_devices(), runtime.current_device()
        require(
            guessed == card,
            f"hcclGroupEnd failed: torch_npu began this batch on card {guessed}, the global rank "
            f"modulo the visible cards, but the rank is on card {card}",
        )

    def sequence_number(self) -> int:
        return self._calls

    def set_timeout(self, timeout: timedelta) -> None:
        self.options._timeout = timeout
        self._wire.set_timeout(timeout)

    def abort(self, reason: str | None) -> None:
        self._closed = f"was aborted: {reason}"
        self._wire.cut()
        self._forget_works()

    def shutdown(self) -> None:
        self._closed = self._closed or "was shut down"
        self._forget_works()

    def start_coalescing(self) -> None:
        self.check_coalescing_card()
        self._coalesced = []

    def end_coalescing(self) -> Batch | None:
        works, self._coalesced = self._coalesced, None
        return Batch(works) if works else None

    @_collective
    def broadcast(self, tensors: Tensors, options: Any) -> Work:
        check("broadcast", MOVED, tensor := only(tensors))
        self._begin("broadcast", tensors, tensors)
        posted = self._wire.broadcast(_snapshot(tensor), options.rootRank)
        if self.rank == options.rootRank:
            return Work(posted, tensors, group=self, convert=lambda _: [])
        return self._poisoned(posted, tensors)

    @_collective
    def all_reduce(self, tensors: Tensors, options: Any) -> Work:
        check("allreduce", REDUCED, tensor := only(tensors))
        self._begin("all_reduce", tensors, tensors)
        return self._reduce(tensors, [tensor], options.reduceOp)

    @_collective
    def all_reduce_coalesced(self, tensors: Tensors, options: Any) -> Batch:
        check("allreduce", REDUCED, *tensors, dense_is_enough=True)
        self._begin("all_reduce", tensors, tensors)
        return Batch([self._reduce([tensor], [tensor], options.reduceOp) for tensor in tensors])

    @_collective
    def reduce(self, tensors: Tensors, options: Any) -> Work:
        check("reduce", REDUCED, only(tensors))
        self._begin("reduce", tensors, tensors)
        outputs = tensors if self.rank == options.rootRank else []
        return self._reduce(outputs, tensors, options.reduceOp)

    @_collective
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Work:
        check("reduce_scatter", SCATTER_REDUCED, output := only(outputs))
        check("reduce_scatter", SCATTER_REDUCED, output, *inputs[0], dense_is_enough=True)
        self._check_one_per_rank(inputs[0])
        require(output.numel() == inputs[0][self.rank].numel(), "Tensors must have identical size")
        self._begin("reduce_scatter", outputs, inputs[0])
        start = sum(tensor.numel() for tensor in inputs[0][: self.rank])
        return self._reduce(outputs, inputs[0], options.reduceOp, start)

    @_collective
    def reduce_scatter_tensor(self, output: Tensor, whole: Tensor, options: Any) -> Batch:
        # torch_npu checks the input alone, and would fill a strided output in the wrong order.
        check("reduce_scatter", SCATTER_REDUCED, output, whole)
        return self._reduce_scatter([output], [whole], options.reduceOp)

    @_collective
    def reduce_scatter_coalesced(self, outputs: Tensors, wholes: Tensors, options: Any) -> Batch:
        check("reduce_scatter", SCATTER_REDUCED, *outputs, *wholes, dense_is_enough=True)
        return self._reduce_scatter(outputs, wholes, options.reduceOp)

    @_collective
    def all_gather(self, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> Work:
        check("allgather", MOVED, share := only(inputs))
        check("allgather", MOVED, share, *outputs[0], dense_is_enough=True)
        self._check_one_per_rank(outputs[0])
        self._begin("all_gather", outputs[0], inputs)
        return self._gather(outputs[0], share, [tensor.numel() for tensor in outputs[0]], list)

    @_collective
    def all_gather_tensors(self, wholes: Tensors, shares: Tensors, options: Any) -> Batch:
        # The real coalesced form checks nothing, and reads a strided tensor as if it were dense.
        for whole, share in zip(wholes, shares, strict=True):
            check("allgather", MOVED, whole, share)
            self._check_shares(whole, share)
        self._begin("all_gather", wholes, shares)
        return Batch(
            [
                self._gather([whole], share, [share.numel()] * self.size, _joined)
                for whole, share in zip(wholes, shares, strict=True)
            ]
        )

    @_collective
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Work:
        check("scatter", MOVED, output := only(outputs))
        root = options.rootRank
        shares = [runtime.on_host(output).new_empty(0)] * self.size
        if self.rank == root:
            check("scatter", MOVED, output, *inputs[0], dense_is_enough=True)
            self._check_one_per_rank(shares := list(inputs[0]))
        self._begin("scatter", outputs, shares)
        counts = [output.numel() * (rank == root) for rank in range(self.size)]
        posted = self._wire.exchange([_snapshot(share) for share in shares], counts)
        return self._poisoned(posted, outputs, convert=lambda buffers: [buffers[root]])

    @_collective
    def all_to_all(self, outputs: Tensors, inputs: Tensors, options: Any) -> Work:
        check("alltoall", MOVED, *outputs, *inputs)
        self._check_one_per_rank(outputs)
        self._check_one_per_rank(inputs)
        self._begin("all_to_all", outputs, inputs)
        counts = [tensor.numel() for tensor in outputs]
        posted = self._wire.exchange([_snapshot(tensor) for tensor in inputs], counts)
        return self._poisoned(posted, outputs, inputs)

    @_collective
    def all_to_all_single(
        self, output: Tensor, whole: Tensor, rows_in: list[int], rows_out: list[int], options: Any
    ) -> Work:
        check("alltoall", MOVED, output, whole)
        incoming, outgoing = self._split(output, rows_in), self._split(whole, rows_out)
        self._begin("all_to_all", [output], [whole])
        posted = self._wire.exchange(_snapshot(whole).split(outgoing), incoming)
        return self._poisoned(posted, [output], [whole], convert=_joined)

    @_collective
    def send(self, tensors: Tensors, peer: int) -> Work:
        check("send", MOVED, tensor := only(tensors))
        self._begin("send", [], tensors, ordered=False)
        posted = self._wire.send(_snapshot(tensor), peer, self._next_turn(peer))
        return Work(posted, [], tensors, group=self, ordered=False)

    @_collective
    def recv(self, tensors: Tensors, peer: int) -> Work:
        check("recv", MOVED, tensor := only(tensors))
        self._begin("recv", tensors, [], ordered=False)
        turn = self._next_turn(peer)

        def in_turn(buffers: Tensors) -> Tensors:
            require(
                buffers[1].item() == turn,
                f"a card would hang here. A send blocks until it is received, so this rank and "
                f"rank {peer} must take turns in the same order, or use batch_isend_irecv",
            )
            return buffers

        posted = self._wire.recv(runtime.on_host(tensor), peer, turn)
        work = Work(posted, tensors, group=self, ordered=False, convert=in_turn)
        work.poison()
        return work

    def batch(self, kinds: Sequence[str], tensors: Tensors, peers: Sequence[int]) -> Batch:
        start = {"isend": self.send, "irecv": self.recv}
        operations = zip(kinds, tensors, peers, strict=True)
        self._is_batching = True
        try:
            return Batch([start[kind]([tensor], peer) for kind, tensor, peer in operations])
        finally:
            self._is_batching = False

    @_collective
    def barrier(self) -> Work:
        runtime.use_device()
        self._begin("barrier", [], [])
        posted = self._wire.reduce(torch.ones(1, device="cpu"), dist.ReduceOp.SUM)
        return Work(posted, [], group=self)

    def begin_inside_kernel(self, kind: str, size: int) -> None:
        """Count a collective of `size` bytes that a fused operator makes."""
        require(self._closed is None, f"The HCCL communicator {self._closed}")
        self._begin(kind, [torch.empty(size, dtype=torch.uint8, device="meta")], [])
        flights.end(filter(None, [self.latest]))

    def exchange_now(self, outgoing: Tensors) -> list[Tensor]:
        """A fused operator's own traffic: a host tensor to each rank, and one from each."""
        posted = self._wire.exchange(outgoing, [tensor.numel() for tensor in outgoing])
        with self.waiting(timedelta(0)) as limit:
            if posted.request is not None:
                posted.request.wait(limit)
        return list(posted.buffers)

    def _begin(self, kind: str, outputs: Tensors, inputs: Tensors, ordered: bool = True) -> None:
        # A group's collectives share a stream, so one may use what an earlier one will produce.
        for work in list(unfinished) if ordered else ():
            if work.ordered and work.group is self and work.writes([*outputs, *inputs]):
                work.wait()
        if self.size > 1:
            size = max(sum(t.nbytes for t in side) for side in (outputs, inputs))
            record_collective(kind, size)
            self.latest = flights.start(kind, size, self if ordered else None)

    def _poisoned(self, posted: Posted, outputs: Tensors, inputs: Tensors = (), **how: Any) -> Work:
        work = Work(posted, outputs, inputs, group=self, **how)
        # Alone in its group, a rank has nothing to fetch into memory that is also the input.
        if self.size > 1 or not work.writes(inputs):
            work.poison()
        return work

    def _next_turn(self, peer: int) -> int:
        """Single transfers with one peer share a stream, where each waits for its counterpart."""
        if self._is_batching or self._coalesced is not None:
            return 0
        self._turns[peer] += 1
        return self._turns[peer]

    def _reduce(self, outputs: Tensors, inputs: Tensors, op: Any, start: int = 0) -> Work:
        check_reduction(op, inputs[0].dtype)
        name = op.op.name
        if name == "PREMUL_SUM":
            factor = op.__getstate__()[1]
            require(not isinstance(factor, Tensor), "HCCL ignores a tensor factor in PREMUL_SUM")
            for tensor in inputs:
                runtime.on_host(tensor).mul_(factor)
        count = sum(output.numel() for output in outputs)

        def convert(buffers: Tensors) -> Tensors:
            share = buffers[0][start : start + count]
            return [share / self.size if name == "AVG" else share]

        data = torch.cat([runtime.on_host(tensor).reshape(-1) for tensor in inputs])
        posted = self._wire.reduce(data, dist.ReduceOp.SUM if name in ("AVG", "PREMUL_SUM") else op)
        return self._poisoned(posted, outputs, inputs, convert=convert)

    def _reduce_scatter(self, outputs: Tensors, wholes: Tensors, op: Any) -> Batch:
        pairs = list(zip(outputs, wholes, strict=True))
        for share, whole in pairs:
            self._check_shares(whole, share)
        self._begin("reduce_scatter", outputs, wholes)
        return Batch([self._reduce([s], [whole], op, self.rank * s.numel()) for s, whole in pairs])

    def _gather(self, outputs: Tensors, share: Tensor, counts: list[int], convert: Any) -> Work:
        data = _snapshot(share)
        posted = self._wire.exchange([data] * self.size, counts)
        work = self._poisoned(posted, outputs, [share], convert=convert)
        # Gathering in place leaves a rank's own share readable all along.
        if any(overlap(share, output) for output in outputs):
            runtime.on_host(share).copy_(data.view(share.shape))
        return work

    def _split(self, tensor: Tensor, rows: list[int]) -> list[int]:
        require(tensor.dim() > 0, "Scalar tensors (0D) are not supported in alltoall")
        if not rows:
            require(len(tensor) % self.size == 0, "Tensor's dim 0 does not divide equally")
            rows = [len(tensor) // self.size] * self.size
        require(len(rows) == self.size, "Number of tensor splits not equal to group size")
        require(sum(rows) == len(tensor), "Split sizes doesn't match total dim 0 size")
        return [count * math.prod(tensor.shape[1:]) for count in rows]

    def _check_one_per_rank(self, tensors: Tensors) -> None:
        require(len(tensors) == self.size, f"Expected {self.size} tensors, one for each rank")

    def _check_shares(self, whole: Tensor, share: Tensor) -> None:
        require(
            whole.numel() == share.numel() * self.size,
            f"A tensor of {whole.numel()} elements is not {self.size} shares of {share.numel()}",
        )

    def _forget_works(self) -> None:
        for work in list(unfinished):
            if work.group is self:
                unfinished.pop(work, None)


def _snapshot(tensor: Tensor) -> Tensor:
    return runtime.on_host(tensor).clone(memory_format=torch.contiguous_format).view(-1)


def _joined(buffers: Tensors) -> Tensors:
    return [torch.cat(list(buffers))]
