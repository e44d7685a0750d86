"""A load is checked in full before anything changes, so that a refusal loses nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from npu_adapter.errors import CheckpointError
from npu_adapter.patching.in_call import holding

Change = Callable[[], object]

_pending: ContextVar[list[Change] | None] = ContextVar("pending_changes", default=None)


def refuse(cause: str) -> CheckpointError:
    return CheckpointError(
        f"Cannot load the optimizer's state: {cause}. This load changed nothing in the optimizer. "
        "Load a whole checkpoint with the model and optimizer settings that it was saved with, or "
        "load its weights alone (--no-load-optim)."
    )


@contextmanager
def all_or_nothing() -> Iterator[list[Change]]:
    """Collect changes, and make them once the outermost such block has ended without an error."""
    if (outer := _pending.get()) is not None:
        yield outer
        return
    changes: list[Change] = []
    try:
        with holding(_pending, changes):
            yield changes
    except (LookupError, AssertionError) as error:
        # How Megatron's loaders, and ours, meet a state that lacks a part.
        raise refuse(f"it is incomplete or of another layout ({error!r})") from error
    for change in changes:
        change()
