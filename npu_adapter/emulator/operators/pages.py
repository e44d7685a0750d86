"""The vendor's pages and source files, from which each limit of an operator is taken."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from npu_adapter.emulator.chips import A2, A3, Chip, current_chip

BEFORE_A5 = (A2, A3)


@dataclass(frozen=True)
class Page:
    operator: str
    repository: str
    revision: str
    path: str

    def require(self, holds: object, limit: str, on: Collection[Chip] | None = None) -> None:
        """Raise unless the limit holds. With `on`, only those chips have it."""
        if not holds and (on is None or current_chip() in on):
            raise RuntimeError(
                f"{self.operator} on an {current_chip().family}: {limit} "
                f"({self.repository}@{self.revision}, {self.path})"
            )
