"""What an optimizer takes from a checkpoint, and how Muon cuts a gated projection."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

Original = Callable[..., Any]

_BOUNDS = ("max_lr", "min_lr", "start_wd", "end_wd")


class _Key(str):
    """Megatron asks whether a key contains a parameter's name, as weight10 does weight1."""

    def __contains__(self, name: Any) -> bool:
        return self.endswith(name)


def _with_keys(state: Any) -> Any:
    if not isinstance(state, dict):
        return state
    return {_Key(k) if isinstance(k, str) else k: _with_keys(v) for k, v in state.items()}


def match_whole_names(original: Original, self: Any, state_dict: dict[str, Any]) -> Any:
    return original(self, _with_keys(state_dict))


def split_state_dict(original: Original, self: Any, state_dict: Any) -> list[Any]:
    """Megatron deals the model's chunks out to its optimizers, but the experts' optimizer has the
    same chunks as the dense one. It would take its master weights from the rounded weights."""
    if state_dict is None or not self.model_chunks:
        return original(self, state_dict)
    if len(self.model_chunks) == 1:
        return [state_dict] * len(self.chained_optimizers)
    prefix = "model" if "model0" in state_dict else "model_"
    weights = {chunk: state_dict[f"{prefix}{i}"] for i, chunk in enumerate(self.model_chunks)}
    owned = (getattr(part, "model_chunks", ()) for part in self.chained_optimizers)
    return [{f"{prefix}{i}": weights[c] for i, c in enumerate(chunks)} or None for chunks in owned]


def number_fp32_first(original: Original, *args: Any, **kwargs: Any) -> Any:
    """A group holds its fp32 parameters first, but Megatron notes their places in the buffers'
    order, and then saves and loads other parameters' state under their names."""
    places, groups = original(*args, **kwargs)
    for number, group in enumerate(groups):
        ordered = sorted(group["params"], key=lambda param: param.dtype != torch.float32)
        places.update({param: (number, place) for place, param in enumerate(ordered)})
    return places, groups


def init_scheduler(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if self.override_opt_param_scheduler:
        groups = self.optimizer.param_groups
        self._given_bounds = [{key: g[key] for key in _BOUNDS if key in g} for g in groups]


def load_scheduler(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """The groups' own bounds outrank the scheduler's, and have just come from the checkpoint."""
    if hasattr(self, "_given_bounds"):
        for group, bounds in zip(self.optimizer.param_groups, self._given_bounds, strict=False):
            for key in _BOUNDS:
                group.pop(key, None)
            group.update(bounds)
    original(self, *args, **kwargs)


def qkv_widths(original: Original, model_cfg: Any) -> list[int]:
    """An output gate, as wide as the queries, lies between them and the key."""
    widths = original(model_cfg)
    return widths[:1] + widths if model_cfg.attention_output_gate else widths
