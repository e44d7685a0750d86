"""With padding in a pack, a document starts at ``cu_seqlens_q_padded``. Multi-token prediction
shifts its targets within ``cu_seqlens_q`` instead, so they cross documents (0.16 to 0.19), and MLA
restarts its rotary positions there (0.13). Multi-token prediction also learns from the padding,
unless the model is given a ``loss_mask`` that hides it.

Retire it when Megatron leaves a pack's padding out of that loss.
"""

from npu_adapter.patching import Fix, Patch, Target, around

_MTP = "megatron.core.transformer.multi_token_prediction"

_by_padded_lengths = around(f"{__name__}.logic:by_padded_lengths")

PATCH = Patch(
    "padded_packs",
    "Makes multi-token prediction and MLA skip the padding of packed sequences.",
    [
        Target(
            "megatron.core.transformer.multi_latent_attention:"
            "MLASelfAttention.get_query_key_value_tensors"
            "(self, hidden_states, key_value_states, position_ids, ...)",
            _by_padded_lengths,
            since="0.13",
            until="0.13",
            shared=True,
        ),
        Target(
            f"{_MTP}:_roll_tensor_packed_seq(tensor, shifts, dims, packed_seq_params, cp_group)",
            _by_padded_lengths,
            since="0.16",
            until="0.19",
        ),
        Target(
            "megatron.core.models.gpt.gpt_model:"
            "GPTModel._postprocess(self, hidden_states, input_ids, position_ids, labels, ...)",
            around(f"{__name__}.logic:postprocess"),
            since="0.16",
            until="0.16",
            shared=True,
        ),
        Target(
            f"{_MTP}:process_mtp_loss(hidden_states, labels, loss_mask, ...)",
            around(f"{__name__}.logic:process_mtp_loss"),
            since="0.17",
            shared=True,
        ),
    ],
    after=["mtp_loss_scale", "mla_gradients"],
    fix=Fix(
        ["d8144e7712"],
        "Multi-token prediction learns from a pack's padding, and up to 0.19 across documents. On "
        "0.13, MLA's positions are off.",
    ),
)
