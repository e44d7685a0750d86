"""Older releases give some losses a weight that depends on the layout of ranks. The numbers are
those of Megatron's pull requests.

- With ``calculate_per_token_loss``, the routers' losses are divided by the tensor- and
  context-parallel sizes (to 0.18, #5047), and ``seq_aux_loss`` by the micro-batch size too (0.16 to
  0.18, #5798). A padding mask makes them count other ranks' tokens again (to 0.19). Without that
  option, they are divided by the context-parallel size (to 0.15).
- The balancing loss is NaN for a micro-batch of padding (to 0.19), and takes its sigmoid in 16 bits
  (0.14 to 0.16, #2765). Its log hangs with multi-token prediction if a stage has no experts (0.13
  to 0.16, #3401).
- The expert bias raises on a padding mask, or masks experts in place of tokens (to 0.19, #6114).
- Multi-token prediction divides by each context-parallel rank's own count of tokens (to 0.20). It
  gives NaN where that is zero (#3396), and raises without labels (#3297), both to 0.16.
- The loss of sparse attention's indexer misses the loss scale and the mean over micro-batches (to
  0.18, #4070).

Retire it with Megatron 0.20.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

_ROUTER = "megatron.core.transformer.moe.router:TopKRouter"
_UTILS = "megatron.core.transformer.moe.moe_utils"

PATCH = Patch(
    "auxiliary_losses",
    "Gives the losses of routers, multi-token prediction and indexers one weight in every layout.",
    [
        Target(
            f"{_ROUTER}.apply_load_balancing_loss",
            around(f"{__name__}.router:apply_load_balancing_loss"),
            parameters=["self", "activation", ...],
            until="0.13",
        ),
        *(
            Target(
                f"{_ROUTER}.attach_and_log_load_balancing_loss",
                around(logic),
                parameters=["self", "activation", "aux_loss_coeff", "aux_loss", ...],
                since=since,
                until=until,
            )
            for logic, since, until in [
                (f"{__name__}.router:attach_scaled", "0.14", "0.15"),
                (f"{__name__}.router:attach_by_total_tokens", "0.16", "0.18"),
                (f"{__name__}.router:attach_by_mean_tokens", "0.19", "0.19"),
            ]
        ),
        Target(
            f"{_ROUTER}._apply_seq_aux_loss",
            around(f"{__name__}.router:apply_seq_aux_loss"),
            since="0.16",
            until="0.18",
        ),
        Target(
            f"{_ROUTER}.apply_z_loss",
            around(f"{__name__}.router:apply_older_z_loss"),
            parameters=["self", "logits", ...],
            until="0.15",
        ),
        Target(
            f"{_ROUTER}.apply_z_loss",
            around(f"{__name__}.router:apply_z_loss"),
            parameters=["self", "logits", ...],
            since="0.16",
            until="0.18",
        ),
        Target(
            f"{_ROUTER}._apply_expert_bias",
            around(f"{__name__}.router:apply_expert_bias"),
            parameters=["self", "routing_map", "padding_mask"],
            since="0.16",
            until="0.19",
        ),
        Target(
            f"{_UTILS}:switch_load_balancing_loss_func",
            around(f"{__name__}.router:balance_without_tokens"),
            parameters=["probs", "tokens_per_expert", "total_num_tokens", ...],
            since="0.16",
            until="0.19",
        ),
        Target(
            f"{_UTILS}:compute_routing_scores_for_aux_loss",
            around(f"{__name__}.router:scores_in_fp32"),
            parameters=["logits", ...],
            since="0.14",
            until="0.16",
        ),
        Target(
            f"{_UTILS}:track_moe_metrics",
            around(f"{__name__}.router:track_moe_metrics"),
            since="0.13",
            until="0.16",
        ),
        Target(
            "megatron.core.models.gpt.gpt_model:GPTModel._postprocess",
            around(f"{__name__}.head_losses:postprocess"),
            parameters=["self", "hidden_states", "input_ids", "position_ids", "labels", ...],
            since="0.14",
            until="0.16",
            shared=True,
        ),
        Target(
            "megatron.core.transformer.multi_token_prediction:process_mtp_loss",
            around(f"{__name__}.head_losses:process_mtp_loss"),
            parameters=["hidden_states", "labels", "loss_mask", ...],
            since="0.17",
            until="0.20",
            shared=True,
        ),
        Target(
            "megatron.core.pipeline_parallel.schedules:forward_step_calc_loss",
            around(f"{__name__}.head_losses:set_indexer_scale"),
            parameters=["model", "output_tensor", "loss_func", "config", ...],
            since="0.16",
            until="0.18",
        ),
        Target(
            "megatron.core.transformer.experimental_attention_variant.dsa:DSAttention.forward",
            around(f"{__name__}.head_losses:sparse_attention"),
            parameters=["self", "query", ...],
            since="0.16",
            until="0.18",
        ),
    ],
)
