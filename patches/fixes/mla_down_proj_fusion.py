"""MLA's fused down projection raises under tensor parallelism, and its norm is never saved."""

import copy
from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, bind, swapped

_MLA = "megatron.core.transformer.multi_latent_attention:FusedMLASelfAttention"

PATCH = Patch(
    "mla_down_proj_fusion",
    "Splits MLA's fused down projection over ranks, and saves its norm.",
    [
        Target(
            f"{_MLA}._qkv_down_projection(self, hidden_states)",
            around(f"{__name__}:fused_down_projection"),
        ),
        Target(
            f"{_MLA}.sharded_state_dict(self, prefix, sharded_offsets, metadata)",
            around(f"{__name__}:with_fused_norm"),
        ),
    ],
    since="0.17",
    until="0.18",
    fix=Fix(["#5383"], "A checkpoint lacks the norm before the fused projection."),
)


def fused_down_projection(original: Original, self: Any, hidden_states: Any) -> Any:
    """Each rank has a share of both projections, which Megatron cuts at their whole widths."""
    from megatron.core import tensor_parallel

    config, group = self.config, self.tp_group
    if group.size() == 1:
        return original(self, hidden_states)
    key_width = config.kv_lora_rank + config.qk_pos_emb_head_dim
    if config.q_lora_rank % group.size() or key_width % group.size():
        raise ValueError(
            f"mla_down_proj_fusion cannot split the widths {config.q_lora_rank} and {key_width} "
            f"over {group.size()} tensor-parallel ranks. Turn it off."
        )
    share = copy.copy(config)
    share.q_lora_rank //= group.size()
    share.kv_lora_rank, share.qk_pos_emb_head_dim = key_width // group.size(), 0
    with swapped(self, config=share):
        query, key = original(self, hidden_states)
    query = tensor_parallel.gather_from_tensor_model_parallel_region(query, group)
    if config.sequence_parallel:
        query = tensor_parallel.scatter_to_sequence_parallel_region(query, group)
    return query, key


def with_fused_norm(original: Original, *args: Any, **kwargs: Any) -> Any:
    """MLA saves its fused down projection in two halves, and forgets the norm inside it."""
    attention, prefix, *others = bind(original, args, kwargs).args
    prefix += "linear_qkv_down_proj."
    whole = attention.linear_qkv_down_proj.sharded_state_dict(prefix, *others)
    norm = {key: value for key, value in whole.items() if key.startswith(f"{prefix}layer_norm_")}
    return {**original(*args, **kwargs), **norm}
