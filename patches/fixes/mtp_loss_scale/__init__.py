"""Multi-token prediction divides its loss by each context-parallel rank's own count of tokens. Up
to 0.16 it gives NaN where that count is zero, and raises without labels.
"""

from npu_adapter.patching import Fix, Patch, Target, around

_GPT = "megatron.core.models.gpt.gpt_model:GPTModel"
_MTP = "megatron.core.transformer.multi_token_prediction"

PATCH = Patch(
    "mtp_loss_scale",
    "Averages multi-token prediction's loss over whole sequences.",
    [
        Target(
            f"{_GPT}._postprocess(self, hidden_states, input_ids, position_ids, labels, ...)",
            around(f"{__name__}.logic:postprocess"),
            since="0.14",
            until="0.16",
        ),
        Target(
            f"{_MTP}:process_mtp_loss(hidden_states, labels, loss_mask, ...)",
            around(f"{__name__}.logic:process_mtp_loss"),
            since="0.17",
            until="0.20",
        ),
    ],
    shared=True,
    fix=Fix(
        ["#3396", "#3297"], "Under CP, multi-token prediction averages over each rank's own tokens."
    ),
)
