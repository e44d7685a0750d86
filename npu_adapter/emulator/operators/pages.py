"""The vendor's pages and source files, from which each limit of an operator is taken."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from npu_adapter.emulator.chips import A2, A3, Chip, current_chip

BEFORE_A5 = (A2, A3)
#: How op-plugin begins the name of a page for an operator in beta.
BETA = "\uff08beta\uff09"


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


def transformer_page(operator: str, revision: str, folder: str, api: str) -> Page:
    """Each page of this repository is cited at the revision at which it was read."""
    return Page(operator, "hicann/ops-transformer", revision, f"{folder}/docs/aclnn{api}.md")


def nn_page(operator: str, folder: str, api: str) -> Page:
    return Page(operator, "hicann/ops-nn", "e5c3fa9", f"{folder}/docs/aclnn{api}.md")


def math_page(operator: str, folder: str, api: str) -> Page:
    return Page(operator, "hicann/ops-math", "c419332", f"{folder}/docs/aclnn{api}.md")


def plugin_page(operator: str, prefix: str = "") -> Page:
    path = f"docs/zh/custom_APIs/torch_npu/{prefix}torch_npu-{operator}.md"
    return Page(operator, "Ascend/op-plugin", "517f2e7", path)
