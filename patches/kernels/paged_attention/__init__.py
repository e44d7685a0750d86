"""Megatron's dynamic engine, the static engine that is built on it, and ``--flash-decode`` attend
over their caches with flash-attn or FlashMLA. Those methods become the NPU's paged kernel.

Retire it when Megatron lets a backend register attention over a cache.
"""

from npu_adapter.mcore.options.declarations import Refusal
from npu_adapter.patching import Patch, Target, around, constant, deferred, instead, returning

_ATTENTION = "megatron.core.transformer.attention"
_MLA = "megatron.core.transformer.multi_latent_attention"
_CONTEXT = "megatron.core.inference.contexts.dynamic_context"

PATCH = Patch(
    "paged_attention",
    "Runs attention over a KV cache on npu_fused_infer_attention_score, in place of flash-attn.",
    [
        Target(
            f"{_ATTENTION}:Attention.flash_decode_and_prefill"
            "(self, q, k, v, max_seqlen_q, max_seqlen_k, cu_seqlens_q, ...)",
            around(f"{__name__}.logic:flash_decode_and_prefill"),
            since="0.13",
        ),
        Target(
            f"{_ATTENTION}:Attention.flash_decode"
            "(self, sequence_len_offset, query_layer, key_layer, ...)",
            around(f"{__name__}.logic:flash_decode"),
        ),
        Target(
            f"{_ATTENTION}:Attention._allocate_memory"
            "(self, inference_max_sequence_length, batch_size, ...)",
            around(f"{__name__}.logic:allocate_memory"),
        ),
        # This module asks for flash-attn only on behalf of the methods above.
        Target(f"{_ATTENTION}:is_fa_min_version", returning(True), since="0.13", shared=True),
        *(
            Target(
                f"{module}:rearrange",
                deferred(f"{__name__}.heads:rearrange_or_ours"),
                since=since,
                create=True,
            )
            for module, since in ((_ATTENTION, "0.13"), (_MLA, "0.14"))
        ),
        Target(
            "megatron.core.models.common.embeddings.rope_utils:"
            "apply_rotary_pos_emb_with_cos_sin(t, cos, sin, rotary_interleaved)",
            instead(f"{__name__}.positions:rotate_by_table"),
        ),
        # Without its Triton kernel, the context writes to the cache by indexing.
        Target(f"{_CONTEXT}:triton_append_key_value_cache", constant(None), since="0.15"),
        Target(
            f"{_CONTEXT}:DynamicInferenceContext.key_value_cache(self, layer_number, ...)",
            around(f"{__name__}.latents:key_value_cache"),
            since="0.14",
        ),
        Target(
            f"{_MLA}:MLASelfAttention.uncompress_kv_from_cache(self, kv_cached)",
            around(f"{__name__}.latents:leave_compressed"),
            since="0.14",
        ),
        Target(
            f"{_MLA}:MLASelfAttention.prepare_for_absorption(self)",
            around(f"{__name__}.latents:prepare_for_absorption"),
            since="0.14",
        ),
    ],
    operators=["npu_fused_infer_attention_score"],
    when_off=[Refusal("flash_decode")],
)
