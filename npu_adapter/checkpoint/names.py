"""The names under which Megatron's checkpoints hold a model's tensors."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

_LAYER = re.compile(r"((?:.*\.)?decoder\.layers\.)(\d+)\.(.+)")
_VOCABULARY = re.compile(
    r"(^|\.)(word_embeddings|output_layer|embed_tokens|lm_head)\.(weight|bias)(\.|$)"
)
# Megatron stores a layer's norms as TransformerEngine does: inside the linear that follows.
FUSED_NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.",
    "pre_mlp_layernorm.": "mlp.linear_fc1.",
}


class Stored(NamedTuple):
    """A name in the checkpoint; for a folded layer also its number and the number of layers."""

    key: str
    layer: tuple[int, ...] = ()
    layers: tuple[int, ...] = ()


def is_in_layer(name: str) -> bool:
    return _LAYER.fullmatch(name) is not None


def has_vocabulary_rows(name: str) -> bool:
    return _VOCABULARY.search(name) is not None


def is_never_stored(name: str, value: Any) -> bool:
    """Megatron's GPT leaves this one out of its checkpoints."""
    return value is None and f".{name}".endswith(".output_layer._extra_state")


def stored_names(kinds: Mapping[str, Any], fold_layers: bool) -> dict[str, Stored]:
    """`kinds` has the names of all ranks, each with what must agree between folded layers."""
    stored = {name: Stored(name) for name in kinds}
    stacks: dict[str, dict[int, dict[str, Any]]] = {}
    for name, kind in kinds.items():
        if match := _LAYER.fullmatch(name):
            stacks.setdefault(match[1], {}).setdefault(int(match[2]), {})[match[3]] = kind
    for stack, layers in stacks.items():
        # Like Megatron, keep the numbers in the names where the layers differ.
        fold = fold_layers and all(layers.get(n) == layers.get(0) for n in range(max(layers) + 1))
        for number, members in layers.items():
            for member in members:
                key = _with_fused_norm(member, members)
                stored[f"{stack}{number}.{member}"] = (
                    Stored(stack + key, (number,), (len(layers),))
                    if fold
                    else Stored(f"{stack}{number}.{key}")
                )
    return stored


def _with_fused_norm(member: str, members: Collection[str]) -> str:
    for norm, linear in FUSED_NORMS.items():
        is_parameter = member.startswith((f"{norm}weight", f"{norm}bias"))
        if is_parameter and any(other.startswith(linear) for other in members):
            return f"{linear}layer_norm_{member.removeprefix(norm)}"
    return member
