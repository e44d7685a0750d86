"""Ranks that share a key head each keep their own query heads, but the gates of all, and raise."""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_ATTENTION = "megatron.core.transformer.attention:SelfAttention"

PATCH = Patch(
    "attention_output_gate",
    "Runs an attention output gate on more ranks than key heads.",
    [
        Target(
            f"{_ATTENTION}.get_query_key_value_tensors(self, hidden_states, ...)",
            around(f"{__name__}:with_own_gates"),
            since="0.16",
            until="0.16",
        )
    ],
    fix=Fix(["#3575"], None),
)


def with_own_gates(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = original(self, *args, **kwargs)
    sharing = self.world_size // self.config.num_query_groups
    if sharing <= 1 or len(tensors) != 4:
        return tensors
    *others, gate = tensors
    return *others, gate.chunk(sharing, 2)[self.pg_collection.tp.rank() % sharing]
