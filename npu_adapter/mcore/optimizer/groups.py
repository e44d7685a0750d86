"""Pairs saved parameter groups with an optimizer's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from npu_adapter.mcore.optimizer.atomic_load import refuse

Group = dict[str, Any]

# Groups that differ in one of these are different groups. The values stand in for absent keys.
_IDENTITY = {"wd_mult": 1.0, "lr_mult": 1.0, "is_expert_parallel": False, "is_decoupled_lr": False}
# These tell groups of one identity apart, but a user may also change them between two runs.
_HINTS = (
    "is_dsa_indexer",
    "optimizer",
    "default_config",
    "max_lr",
    "min_lr",
    "start_wd",
    "end_wd",
    "eps",
    "betas",
)
# How this process computes a step is its own affair, whatever the saving one did.
_NOT_LOADED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
# The offloading optimizer copies these classes into its groups, and never reads them from there.
# torch.load refuses a file that names them.
NOT_SAVED = ("cpu_optimizer_cls", "gpu_optimizer_cls")


def _value(group: Group, key: str, default: Any = None) -> Any:
    # NeMo renames wd_mult and lr_mult to pre_wd_mult and pre_lr_mult.
    return group.get(key, group.get(f"pre_{key}", default))


def _identity(group: Group) -> dict[str, Any]:
    return {key: _value(group, key, default) for key, default in _IDENTITY.items()}


def _differences(one: Group, other: Group) -> list[bool]:
    return [(_value(one, key) or None) != (_value(other, key) or None) for key in _HINTS]


def splits_saved_groups(live: Sequence[Group], saved: Sequence[Group]) -> bool:
    """From 0.21, sparse-attention indexers have groups that earlier checkpoints lack."""
    return any(group.get("is_dsa_indexer") for group in live) and not any(
        group.get("is_dsa_indexer") for group in saved
    )


def match(live: Sequence[Group], saved: Sequence[Group]) -> list[int]:
    """Return the index of each live group's saved one. Equally good candidates go in order."""
    candidates = sorted(
        (sum(differences := _differences(ours, theirs)), differences, i, j)
        for i, ours in enumerate(live)
        for j, theirs in enumerate(saved)
        if _identity(ours) == _identity(theirs)
    )
    may_share = splits_saved_groups(live, saved)
    found: dict[int, int] = {}
    for *_, i, j in candidates:
        if i not in found and (may_share or j not in found.values()):
            found[i] = j
    for i, group in enumerate(live):
        if i not in found:
            raise refuse(
                f"none of its {len(saved)} parameter groups is left for group {i} of {len(live)}, "
                f"{_identity(group)}; it has {[_identity(theirs) for theirs in saved]}"
            )
    return [found[i] for i in range(len(live))]


def merge(live: Group, saved: Group) -> Group:
    """Return the live group with the saved one's settings, under the live one's spellings."""
    merged = dict(live)
    for key, value in saved.items():
        if key not in _NOT_LOADED and key.removeprefix("pre_") not in _IDENTITY:
            merged[key] = value
    return merged


def in_live_order(live: Sequence[Group], saved: Sequence[Group]) -> list[Group]:
    return [merge(group, saved[j]) for group, j in zip(live, match(live, saved), strict=True)]
