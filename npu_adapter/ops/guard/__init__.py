"""Checks a kernel against plain torch when it first meets a kind of input. Replaces a wrong one.

ops/ launches each kernel through a `Guarded`. The modules beside this one hold the references.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from npu_adapter import torch_compat
from npu_adapter.errors import KernelError
from npu_adapter.log import logger
from npu_adapter.ops.guard import peers
from npu_adapter.ops.guard.limits import Comparison, Finding, compare_all
from npu_adapter.settings import DISABLE

#: The most bytes that are copied so that a kernel which writes in place can be undone.
LARGEST_COPY = 128 << 20
# Zeros and overflows prove nothing. Such a kind is checked again at call 2, 4, 8, ... up to this.
_LAST_TRY = 2**16
_RIGHT, _WRONG = -1, -2

#: By operator and kind: `_RIGHT`, `_WRONG`, or the number of calls so far, while it is open.
verdicts: dict[tuple[str, Hashable], int] = {}
#: The message of each wrong kernel that this process has met.
alarms: list[str] = []


class _State:
    is_on = False
    has_values = True
    optimizer_steps = 0
    has_checked = False


@contextlib.contextmanager
def switched_on() -> Iterator[None]:
    hook = register_optimizer_step_pre_hook(_follow_peers)
    with _switched(True), hook:
        yield


def paused() -> contextlib.AbstractContextManager[None]:
    """Within it every kernel runs as it is, in all threads."""
    return _switched(False)


@contextlib.contextmanager
def _switched(is_on: bool) -> Iterator[None]:
    before, _State.is_on = _State.is_on, is_on
    try:
        yield
    finally:
        _State.is_on = before


def run_without_values() -> None:
    """For a job on shapes alone: each check does its work once, and its finding is not read."""
    _State.has_values = False


@functools.lru_cache(maxsize=4096)
def rounded(count: int) -> int:
    """The next power of two, so that packed and routed batches have few kinds."""
    return 1 << (count - 1).bit_length()


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif type(value) in (list, tuple):
            yield from tensors_in(value)


class Before(NamedTuple):
    """What a kernel is about to change. `undo` puts that back, and returns whether it could."""

    samples: Any
    undo: Callable[[], bool]


def restorer(tensors: Sequence[Tensor]) -> Callable[[], bool]:
    """An `undo` for these tensors, which fails if they are too large to copy."""
    if sum(tensor.nbytes for tensor in tensors) > LARGEST_COPY:
        return lambda: False
    copies = [tensor.clone() for tensor in tensors]

    def undo() -> bool:
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.copy_(copy)
        return True

    return undo


@dataclass(frozen=True)
class Guarded:
    """A kernel with its check. Each function takes the arguments of the call.

    Attributes:
        operator: The kernel's name.
        patch: The patch without which it is not launched.
        launch: Runs the kernel.
        plain: Does the same in plain torch.
        kind: What tells this call from one that may take another path through the kernel.
        compare: Gets the result first, or the `Before.samples` if there are any.
        before: For a kernel that changes its arguments or a generator.
        rehearsal: Scratch arguments to try first, with what a job's first call lacks.
        spreads: The arguments from which an inf or NaN may spread further than in plain torch.
        group: The ranks that launch it together. They share one finding.
    """

    operator: str
    patch: str
    launch: Callable[..., Any]
    plain: Callable[..., Any]
    kind: Callable[..., Hashable]
    compare: Callable[..., Iterable[Comparison]]
    before: Callable[..., Before] | None = None
    rehearsal: Callable[..., Sequence[Any]] | None = None
    spreads: slice | None = None
    group: Callable[..., Any] | None = None

    def __call__(self, *args: Any) -> Any:
        if not _State.is_on or torch.compiler.is_compiling():
            return self.launch(*args)
        key = self.operator, self.kind(*args)
        verdict = verdicts.get(key, 0)
        if verdict == _RIGHT:
            return self.launch(*args)
        if verdict != _WRONG and repr(key) not in peers.wrong_kinds:
            if not _can_read(next(tensors_in(args))):
                return self.launch(*args)
            calls = verdicts[key] = verdict + 1
            if calls != rounded(calls):
                return self.launch(*args)
            result = self._checked(key, args)
            if verdicts[key] != _WRONG:
                return result
            del result
        with torch.autocast("npu", enabled=False):
            return self.plain(*args)

    def _checked(self, key: tuple[str, Hashable], args: Sequence[Any]) -> Any:
        _State.has_checked = True
        if self.rehearsal:
            with _unseen():
                fault = self._try(self.rehearsal(*args))[1].fault
            if fault:
                return self._alarm(key, args, fault, can_replace=True)
        result, finding, undo = self._try(args)
        if finding.fault:
            # Selective checkpointing has recorded the launch, and would replay its result.
            is_recorded = torch_compat.in_dispatch_mode()
            with _unseen():
                self._alarm(key, args, finding.fault, can_replace=not is_recorded and undo())
        elif finding.is_proof or verdicts[key] >= _LAST_TRY:
            verdicts[key] = _RIGHT
        return result

    def _try(self, args: Sequence[Any]) -> tuple[Any, Finding, Callable[[], bool]]:
        with _unseen():
            samples, undo = self.before(*args) if self.before else (None, lambda: True)
        result = self.launch(*args)
        with _unseen():
            read = compare_all(self.compare(result if samples is None else samples, *args))
            if not _State.has_values:
                return result, Finding(None, is_proof=True), undo
            finding = read()
            if finding.fault and not _is_finite(args[self.spreads or slice(None)]):
                finding = Finding(None, is_proof=False)
            if self.group:
                finding = _agreed(finding, self.group(*args))
        return result, finding, undo

    def _alarm(self, key: Any, args: Sequence[Any], fault: str, can_replace: bool) -> None:
        tensors = list(tensors_in(args))
        shapes = [f"{str(t.dtype).removeprefix('torch.')} {list(t.shape)}" for t in tensors[:6]]
        rank = f" on rank {dist.get_rank()}" if dist.is_initialized() else ""
        outcome = (
            "Plain torch replaces it for this kind of input, from this call on."
            if can_replace
            else "This call cannot be repeated in plain torch, so the job stops. Resume from the "
            "last checkpoint."
        )
        message = (
            f"WRONG KERNEL: {self.operator}{rank}, for {', '.join(shapes)}"
            f"{', ...' * (len(tensors) > 6)} on {torch_npu.npu.get_device_name()} with CANN "
            f"{_cann_version()}: {fault}. {outcome} To avoid the kernel, set {DISABLE}={self.patch}"
        )
        alarms.append(message)
        if not can_replace:
            del verdicts[key]  # A caller that catches the error gets it again.
            raise KernelError(message)
        verdicts[key] = _WRONG
        logger.critical("%s", message)
        if not self.group:
            peers.tell(repr(key), message)


def _follow_peers(*_: Any) -> None:
    """Gradients have been reduced by now, so each rank sees what any found in these passes."""
    if not _State.is_on or not _State.has_values or torch.compiler.is_compiling():
        return
    _State.optimizer_steps += 1
    if _State.has_checked or _State.optimizer_steps == rounded(_State.optimizer_steps):
        _State.has_checked = False
        if peers.listen():
            verdicts.update({key: _WRONG for key in verdicts if repr(key) in peers.wrong_kinds})


def _agreed(finding: Finding, group: Any) -> Finding:
    own = [float(finding.fault is not None), float(finding.is_proof)]
    flags = torch.tensor(own, dtype=torch.float32, device="npu")
    dist.all_reduce(flags, group=group)
    faults, proofs = flags.tolist()
    fault = finding.fault or ("another rank of its group got a wrong result" if faults else None)
    return Finding(fault, is_proof=proofs > 0)


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    with torch_compat.without_modes(), torch.no_grad(), torch.autocast("npu", enabled=False):
        yield


def _can_read(tensor: Tensor) -> bool:
    """Not while a graph is traced or captured."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.device.type == "npu"
        and tensor.numel() > 0
        and not torch_npu.npu.is_current_stream_capturing()
    )


def _is_finite(args: Sequence[Any]) -> bool:
    floats = [tensor for tensor in tensors_in(args) if tensor.is_floating_point()]
    return all(t.amax().isfinite() and t.amin().isfinite() for t in floats if t.numel())


def _cann_version() -> str:
    return torch_npu.utils.get_cann_version() or "of an unknown version"
