"""Tells the other ranks of a wrong kernel, through the job's store.

A collective cannot do it: pipeline stages and experts meet a kind at different times, or never.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any

import torch.distributed as dist

from npu_adapter.log import is_rank_zero, logger

_KEY = "npu_adapter/wrong_kernels"

#: The kinds that any rank has replaced, by their ``repr``.
wrong_kinds: set[str] = set()


def tell(kind: str, message: str) -> None:
    wrong_kinds.add(kind)
    # The store's host may have gone, as under fault tolerance. Each rank still checks for itself.
    with contextlib.suppress(RuntimeError):
        if (store := _store()) is not None:
            store.append(_KEY, json.dumps([kind, message]) + "\n")


def listen() -> bool:
    """Return whether there is news. It waits for neither a rank nor the device."""
    known = len(wrong_kinds)
    with contextlib.suppress(RuntimeError):
        if (store := _store()) is not None and store.check([_KEY]):
            for kind, message in map(json.loads, store.get(_KEY).splitlines()):
                if kind not in wrong_kinds and is_rank_zero():  # Often the only log that is read.
                    logger.critical("%s", message)
                wrong_kinds.add(kind)
    return len(wrong_kinds) > known


def _store() -> Any:
    world: Any = dist.group.WORLD
    return world.get_group_store() if world is not None and world.size() > 1 else None
