"""Simulates the other ranks. They are taken to hold what this one does."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.emulator import hccl
from npu_adapter.emulator.hccl import group as real
from npu_adapter.emulator.hccl.wire import Posted, Wire
from npu_adapter.emulator.hccl.work import Work
from npu_adapter.emulator.native import runtime
from npu_adapter.emulator.shapes import values

Tensors = Sequence[Tensor]

_LARGEST_MESSAGE = 2**16


class Collective(NamedTuple):
    """`ranks` are the group's, or the two ends of a transfer."""

    kind: str
    group: str
    ranks: tuple[int, ...]
    bytes: int


#: Hears of a collective as it starts. What it returns is called once someone waits for that.
Observer = Callable[[Collective], Callable[[], None]]

#: The flags and sizes that rank 0 told others, by message. Later stages hear the same.
Tape = dict[str, list[list[Any]]]


def install(rank: int, ranks: int, tape: Tape, observe: Observer) -> None:
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    _Group.world, _Group.tape, _Group.observe = ranks, tape, observe
    hccl.group_type = _Group
    initialize, new_group = dist.init_process_group, dist.new_group

    @functools.wraps(initialize)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(initialize).bind(*args, **kwargs).arguments
        backend = _without_gloo(given.get("backend") or "cpu:gloo,npu:hccl")
        alone = {"init_method": None, "store": dist.HashStore(), "rank": rank, "world_size": ranks}
        initialize(**{**given, **alone, "backend": backend})

    @functools.wraps(new_group)
    def create(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(new_group).bind(*args, **kwargs).arguments
        _Group.description = given.get("group_desc")
        group = new_group(**{**given, "backend": _without_gloo(given.get("backend"))})
        _Group.description = None
        return group

    for module in (dist, dist.distributed_c10d):
        vars(module).update(init_process_group=init_process_group, new_group=create)


def _without_gloo(backend: str | None) -> str | None:
    if backend is None:
        return None
    return "cpu:fake" if backend.lower() == "gloo" else backend.replace("gloo", "fake")


class _ObservedWork(Work):
    ended: Callable[[], None] | None = None

    def _finish(self, timeout: timedelta) -> None:
        if self.ended:
            self.ended()
        super()._finish(timeout)


class _Group(real.Group):
    """The emulator's group keeps its checks and its counts. Only the data takes another way."""

    # The wire of a group of one connects to nobody.
    wire_type = staticmethod(lambda store, rank, size, timeout: Wire(store, 0, 1, timeout))
    world: ClassVar[int]
    tape: ClassVar[Tape]
    observe: ClassVar[Any]
    description: ClassVar[str | None] = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._ranks = tuple(self.options.global_ranks_in_group or range(self.size))
        whole = "world" if self.size == self.world else "unnamed"
        name = self.description or whole
        self._name = name.lower().replace("_group", "").replace("_", " ")
        self._peer = 0
        self._ended: Callable[[], None] | None = None
        self._heard: dict[str, int] = {}

    @real._collective
    def broadcast(self, tensors: Tensors, options: Any) -> Work:
        self._begin("broadcast", tensors, tensors)
        message = f"broadcast {self._name}"
        if self.rank == options.rootRank:
            self._tell(message, tensors[0])
        else:
            self._hear(message, tensors[0])
        return self._done(tensors)

    @real._collective
    def send(self, tensors: Tensors, peer: int) -> Work:
        self._peer = peer
        self._begin("send", [], tensors, ordered=False)
        self._tell("transfer", tensors[0])
        return self._done([], tensors, ordered=False)

    @real._collective
    def recv(self, tensors: Tensors, peer: int) -> Work:
        self._peer = peer
        self._begin("recv", tensors, [], ordered=False)
        self._hear("transfer", tensors[0])
        return self._done(tensors, ordered=False)

    @real._collective
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Work:
        shares = inputs[0] if self.rank == options.rootRank else []
        self._begin("scatter", outputs, shares)
        self._fill(outputs, shares[self.rank : self.rank + 1], lambda share: share)
        return self._done(outputs)

    @real._collective
    def all_to_all(self, outputs: Tensors, inputs: Tensors, options: Any) -> Work:
        self._begin("all_to_all", outputs, inputs)
        for output in outputs:
            self._fill([output], [inputs[self.rank]], lambda share: share)
        return self._done(outputs, inputs)

    @real._collective
    def all_to_all_single(
        self, output: Tensor, whole: Tensor, rows_in: list[int], rows_out: list[int], options: Any
    ) -> Work:
        self._begin("all_to_all", [output], [whole])
        self._fill([output], [whole], lambda data: data)
        return self._done([output], [whole])

    @real._collective
    def barrier(self) -> Work:
        self._begin("barrier", [], [])
        return self._done([])

    def _begin(self, kind: str, outputs: Tensors, inputs: Tensors, ordered: bool = True) -> None:
        super()._begin(kind, outputs, inputs, ordered)
        if self.size > 1:
            ends = self._ranks[self.rank], self._ranks[self._peer]
            ranks = ends if kind in ("send", "recv") else self._ranks
            size = max(sum(tensor.nbytes for tensor in side) for side in (outputs, inputs))
            self._ended = type(self).observe(Collective(kind, self._name, ranks, size))

    def _reduce(self, outputs: Tensors, inputs: Tensors, op: Any, start: int = 0) -> Work:
        count = sum(output.numel() for output in outputs)

        def reduced(data: Tensor) -> Tensor:
            share = data[start : start + count]
            return share * self.size if op.op.name == "SUM" else share

        self._fill(outputs, inputs, reduced)
        return self._done(outputs, inputs)

    def _gather(self, outputs: Tensors, share: Tensor, counts: list[int], convert: Any) -> Work:
        self._fill(outputs, [share], lambda data: data.repeat(self.size))
        return self._done(outputs, [share])

    def _done(self, outputs: Tensors, inputs: Tensors = (), ordered: bool = True) -> Work:
        """Like a real one, it keeps its tensors' memory until it is waited for."""
        work = _ObservedWork(Posted(None, []), outputs, inputs, group=self, ordered=ordered)
        work.ended = self._ended
        return work

    def _fill(self, outputs: Tensors, inputs: Tensors, make: Callable[[Tensor], Tensor]) -> None:
        sizes = [output.numel() for output in outputs]
        is_small = outputs and values.is_small(sum(sizes), outputs[0].dtype)
        if inputs and is_small and all(map(values.is_computed, inputs)):
            data = make(torch.cat([runtime.on_host(t).reshape(-1) for t in inputs]))
            if len(data) == sum(sizes):
                for output, part in zip(outputs, data.split(sizes), strict=True):
                    values.write(output, part)
                return
        for output in outputs:
            values.forget(output)

    def _tell(self, message: str, tensor: Tensor) -> None:
        if self._ranks[self.rank] == 0 and _is_message(tensor) and values.is_known(tensor):
            told = self.tape.setdefault(_topic(message, tensor), [])
            told.append(runtime.on_host(tensor).flatten().tolist())

    def _hear(self, message: str, tensor: Tensor) -> None:
        topic = _topic(message, tensor)
        if not _is_message(tensor) or not (told := self.tape.get(topic)):
            values.forget(tensor)
            return
        turn = self._heard[topic] = self._heard.get(topic, -1) + 1
        values.write(tensor, torch.tensor(told[min(turn, len(told) - 1)], device="cpu"))


def _is_message(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.numel() <= _LARGEST_MESSAGE


def _topic(message: str, tensor: Tensor) -> str:
    return f"{message} {tensor.dtype} {list(tensor.shape)}"
