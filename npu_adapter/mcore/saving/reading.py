"""What the checks of a load share: their ranks agree on a fault, which then changes nothing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException, FileSystemReader
from torch.distributed.tensor import DTensor

from npu_adapter.checkpoint.agreement import failing_together
from npu_adapter.errors import CheckpointError
from npu_adapter.patching.in_call import Original, bind, holding

# Ahead of torch's own readers, which start at 10.
_PRIORITY = 7


@dataclass
class Load:
    """One call of Megatron's into torch's loader."""

    #: The group that has yet to hear how this rank's check went, if there is one.
    waiting: list[Any]
    #: torch hides an error in reading the metadata behind one of its own.
    fault: CheckpointError | None = None

    def together(self) -> contextlib.AbstractContextManager[None]:
        return failing_together(self.waiting.pop()) if self.waiting else contextlib.nullcontext()


under_way: ContextVar[Load | None] = ContextVar("load_under_way", default=None)
# The groups, one or none, that are known to be loading together.
_collective: ContextVar[tuple[Any, ...]] = ContextVar("collective_load", default=())


def collectively(group: Any) -> contextlib.AbstractContextManager[None]:
    """Declare that every rank of the group makes the loads in this block."""
    return holding(_collective, (group,))


@functools.cache
def _register_reader() -> None:
    def keep_on_host(storage: Any, location: str) -> Any:
        # Outside Megatron's loaders, torch.load behaves as ever.
        return storage if under_way.get() is not None and location.startswith("cuda") else None

    torch.serialization.register_package(_PRIORITY, lambda storage: None, keep_on_host)


@contextlib.contextmanager
def reading(*groups: Any) -> Iterator[None]:
    """Around torch's loader: damage is raised as itself, and not inside torch's exception."""
    _register_reader()
    load = Load(list(groups))
    try:
        with holding(under_way, load):
            yield
    except BaseException as error:
        failures = error.failures.values() if isinstance(error, CheckpointException) else ()
        causes = [load.fault, *(cause for cause, _ in failures)]
        with load.together():
            if found := next((c for c in causes if isinstance(c, CheckpointError)), None):
                raise CheckpointError(str(found)) from None
            raise


def loading_together(original: Original, args: Any, kwargs: Any) -> list[Any]:
    """``dist_checkpointing.load`` is known to be a collective only if it validates."""
    given = bind(original, args, kwargs).arguments
    if given.get("validate_access_integrity", True):
        return [given.get("process_group")]
    return list(_collective.get())


def before_load(prepare: Callable[[Any, Any], Any]) -> Original:
    """Make logic around ``dist_checkpointing.load`` from a function that checks its template
    against the folder, and returns the template to load. If it raises on one rank, all raise."""

    def load(
        original: Original, sharded_state_dict: Any, checkpoint_dir: Any, *args: Any, **kwargs: Any
    ) -> Any:
        groups = loading_together(original, (sharded_state_dict, checkpoint_dir, *args), kwargs)
        with Load(groups).together():
            template = prepare(sharded_state_dict, checkpoint_dir)
        return original(template, checkpoint_dir, *args, **kwargs)

    return load


def saved_entries(checkpoint_dir: Any) -> dict[str, Any] | None:
    """What ``.metadata`` lists. None for zarr, and for no checkpoint, which Megatron reports."""
    from megatron.core.dist_checkpointing import core

    config = core.maybe_load_config(str(checkpoint_dir))
    if config is None or config.sharded_backend == "zarr":
        return None
    with reading():
        return reader_of(checkpoint_dir).read_metadata().state_dict_metadata


def reader_of(checkpoint_dir: Any) -> Any:
    from megatron.core.dist_checkpointing.strategies import torch as strategies

    return getattr(strategies, "_get_filesystem_reader", FileSystemReader)(checkpoint_dir)


@contextlib.contextmanager
def restoring(on: type[BaseException]) -> Iterator[Callable[[Iterable[Any]], None]]:
    """Yield a function that keeps host copies of tensors. They are put back if the block raises."""
    kept = []

    def keep(values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, torch.Tensor):
                local = (value.to_local() if isinstance(value, DTensor) else value).detach()
                if not local.is_meta and local.untyped_storage().nbytes():
                    kept.append((local, local.to("cpu", copy=True)))

    try:
        yield keep
    except on:
        for tensor, before in kept:
            tensor.copy_(before)
        raise
