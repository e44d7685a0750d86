"""The ranks that step one optimizer together, and the audit's exchanges between them."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from npu_adapter.checkpoint.agreement import gather
from npu_adapter.torch_compat import default_store

_MOST_SLOTS = 2**16


def number_of(*description: Any) -> int:
    """A positive int64, the same in every process."""
    digest = hashlib.blake2b(repr(description).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 2 | 1


class Ranks:
    """A grid of ranks, with one group along each side. Without groups, this rank alone."""

    def __init__(self, *groups: Any) -> None:
        self.size = math.prod(group.size() for group in groups)
        # The job has that group's communicator already, and each further one takes memory.
        sides: Any = [dist.group.WORLD] if self.size == dist.get_world_size() else groups
        self._groups = [group for group in sides if group.size() > 1]

    @classmethod
    def of_optimizer(cls, given: Mapping[str, Any]) -> Ranks | None:
        """From the arguments that built it. None if they do not tell."""
        own = given.get("pg_collection") or given.get("grad_comm_pgs")
        if own is None:
            replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
            return cls(parallel_state.get_model_parallel_group(), replicas)
        groups = [getattr(own, name, None) for name in ("mp", "dp_cp")]
        return cls(*groups) if all(isinstance(g, dist.ProcessGroup) for g in groups) else None

    def sum(self, values: Any) -> np.ndarray:
        return self._reduce(np.asarray(values, np.int64), dist.ReduceOp.SUM)

    def max(self, values: np.ndarray) -> np.ndarray:
        return self._reduce(values, dist.ReduceOp.MAX)

    def _reduce(self, values: np.ndarray, op: Any) -> np.ndarray:
        if not self._groups or not values.size:
            return values
        tensor = torch.from_numpy(values).to("npu")
        for group in self._groups:
            dist.all_reduce(tensor, op, group)
        return tensor.cpu().numpy()

    def rows(self, numbers: Collection[int], at_most: int) -> dict[int, int]:
        """Give each number that any rank has a row, the same on all. There are `at_most`.

        A gather would grow with the ranks. Here the numbers compete for the slots of one table,
        and the few that lose try again in other slots.
        """
        known: set[int] = set()
        for attempt in itertools.count():
            table = np.zeros(min(16 * at_most, _MOST_SLOTS), np.int64)
            for number in set(numbers) - known:
                slot = number_of(number, attempt) % len(table)
                table[slot] = max(table[slot], number)
            table = self.max(table)
            if not table.any():
                break
            known.update(table[table > 0].tolist())
        return {number: row for row, number in enumerate(sorted(known))}

    def gather(self, items: list[Any]) -> list[Any]:
        for group in self._groups:
            items = list(itertools.chain(*gather(items, group)))
        return items

    # A load need not be collective, so ranks learn of each other's through the store.

    def announce(self, event: str) -> None:
        if self._groups and dist.is_initialized():
            default_store().add(event, 1)

    def all_announced(self, event: str) -> bool:
        """The first to ask answers for all. After a yes every rank will ask, as all announced."""
        if not self._groups:
            return True
        store = default_store()
        answer = "yes" if store.add(event, 0) == self.size else "no"
        return store.compare_set(f"{event}/by all", "", answer) == b"yes"
