"""Keeps the ranks of a launcher in step, through its store: HCCL is among the things on trial."""

from __future__ import annotations

import contextlib
import json
import os
import time
from datetime import timedelta
from typing import Any

from npu_adapter.errors import AdapterError

# How long a rank may take to finish a check by itself, once another has failed it.
_GRACE_SECONDS = 20


class Peers:
    def __init__(self, seconds: float) -> None:
        self.rank, self.world = 0, 1
        self.job = f"npu-adapter-check-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._round = 0
        self._trouble_since: float | None = None
        self._store: Any = None
        if os.environ.get("WORLD_SIZE", "1") != "1":
            try:
                self._connect(timedelta(seconds=seconds))
            except (ImportError, ValueError, RuntimeError) as error:
                raise AdapterError(
                    f"WORLD_SIZE is set, but the ranks cannot meet: {error}. Start them with "
                    "torchrun, or unset WORLD_SIZE to check one card."
                ) from error

    def _connect(self, timeout: timedelta) -> None:
        # This process must outlive whatever the device's library does.
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        import torch.distributed as dist

        store, self.rank, self.world = next(dist.rendezvous("env://", timeout=timeout))
        self._store = dist.PrefixStore(self.job, store)

    def exchange(self, value: Any, trouble: bool = False) -> list[Any]:
        """Return every rank's value."""
        if self._store is None:
            return [value]
        try:
            if trouble:
                self._store.set(f"{self._round}/trouble", "1")
            self._store.set(f"{self._round}/{self.rank}", json.dumps(value))
            values = self._store.multi_get([f"{self._round}/{r}" for r in range(self.world)])
        except RuntimeError as error:
            raise AdapterError(f"a rank is gone ({error}). See that rank's output.") from error
        self._round, self._trouble_since = self._round + 1, None
        return [json.loads(value) for value in values]

    def waiting_in_vain(self) -> bool:
        """Whether this rank is probably in a collective that a failed rank will never join."""
        if self._trouble_since is not None:
            return time.monotonic() - self._trouble_since > _GRACE_SECONDS
        try:
            if self._store is not None and self._store.check([f"{self._round}/trouble"]):
                self._trouble_since = time.monotonic()
        except RuntimeError:  # The store's host is gone, as the next exchange will say.
            return True
        return False

    def part(self) -> None:
        """Wait until rank 0 has reported: a launcher kills all ranks when one exits with 1."""
        self.exchange(None)
        # Rank 0 may be the store's host, and so leaves last.
        with contextlib.suppress(AdapterError):
            self.exchange(None)
