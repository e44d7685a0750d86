"""The ``_extra_state`` entry in which each TransformerEngine module keeps its FP8 scales.

It is written empty, as TransformerEngine does, except by a linear under delayed scaling. All others
ignore what a checkpoint holds there, and it may be absent.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

KEY = "_extra_state"


class ExtraState:
    """Put it before the module among the base classes."""

    #: Grouped experts save None in place of an empty tensor.
    saves_none = False

    def get_extra_state(self) -> Tensor | None:
        return None if self.saves_none else _empty()

    def set_extra_state(self, state: Any) -> None:
        """A linear has read its scales by now."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        _drop_entries(self, state, prefix)
        state[prefix + KEY] = None
        super()._load_from_state_dict(state, prefix, *args)  # type: ignore[misc]


def with_extra_state(module: nn.Module) -> nn.Module:
    """Give the entry to a module whose class has none."""
    module.register_state_dict_post_hook(_add_entry)
    module.register_load_state_dict_pre_hook(_drop_entries)
    return module


def _empty() -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu")


def _add_entry(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state[prefix + KEY] = _empty()


def _drop_entries(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A sharded checkpoint of grouped experts has a numbered entry for each."""
    for key in [key for key in state if key.startswith(prefix + KEY)]:
        del state[key]
