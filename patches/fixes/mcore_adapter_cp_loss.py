"""Under context parallelism mcore_adapter's trainer reports the tokens of the whole sequence on
every rank, and Megatron divides by the number of ranks again. The logged loss is right, while the
gradient is too small by that number, which moves clipping and the weight of auxiliary losses.

Retire it when McaTrainer counts each token once.
"""

from __future__ import annotations

from typing import Any

from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around

PATCH = Patch(
    "mcore_adapter_cp_loss",
    "Gives mcore_adapter's trainer the gradient of one rank under context parallelism.",
    [
        Target(
            "mcore_adapter.trainer.trainer:McaTrainer._post_compute_loss(self, loss_mask, losses)",
            around(f"{__name__}:counting_tokens_once"),
        )
    ],
    framework=Framework("mcore_adapter", "mcore-adapter", oldest="0.10", newest="0.10"),
    fix=Fix([], "Under CP, the gradient is divided by the number of CP ranks."),
)


def counting_tokens_once(original: Original, trainer: Any, loss_mask: Any, losses: Any) -> Any:
    loss, tokens, metrics = original(trainer, loss_mask, losses)
    config = trainer.model.config
    if config.context_parallel_size == 1:
        return loss, tokens, metrics
    if config.calculate_per_token_loss:
        return loss, loss_mask.sum().int(), metrics
    return loss * config.context_parallel_size, tokens, metrics
