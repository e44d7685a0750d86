"""Without TransformerEngine, Megatron's attention holds every score, repeats keys and values for
grouped queries, and refuses packed sequences, a bias and MLA's head sizes. The class itself is
patched, so every spec that names it runs on ``npu_fusion_attention``.

Retire it when Megatron lets a backend register its core attention.
"""

from npu_adapter.mcore.micro_batch_targets import MICRO_BATCH
from npu_adapter.mcore.options.conditions import WITHOUT_MASKS
from npu_adapter.mcore.options.declarations import Refusal
from npu_adapter.patching import Patch, Target, around

_CLASS = "megatron.core.transformer.dot_product_attention:DotProductAttention"

PATCH = Patch(
    "attention",
    "Runs DotProductAttention on npu_fusion_attention, with masks, windows and packed sequences.",
    [
        Target(
            f"{_CLASS}.__init__(self, config, layer_number, attn_mask_type, attention_type, ...)",
            around("npu_adapter.mcore.attention.dot_product:init"),
            shared=True,
        ),
        Target(
            f"{_CLASS}.forward(self, query, key, value, attention_mask, attn_mask_type, "
            "attention_bias, packed_seq_params)",
            around("npu_adapter.mcore.attention.dot_product:forward"),
            shared=True,
        ),
        Target(
            "megatron.core.transformer.attention:Attention._adjust_key_value_for_inference"
            "(self, inference_context, query, key, value, ...)",
            around("npu_adapter.mcore.attention.dot_product:adjust_key_value"),
            shared=True,
        ),
        *MICRO_BATCH,
    ],
    operators=["npu_fusion_attention", "npu_fusion_attention_grad", "npu_ring_attention_update"],
    when_off=[Refusal("reset_attention_mask", only_if=WITHOUT_MASKS)],
)
