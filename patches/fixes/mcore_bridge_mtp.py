"""mcore-bridge weighs the loss of multi-token prediction by each context-parallel rank's own counts
of targets, one of which may be zero. So the loss is weighed anew as it is attached.
"""

import sys
from types import SimpleNamespace
from typing import Any

from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around, bind, swapped

_GPT = "mcore_bridge.model.gpt_model:GPTModel"

PATCH = Patch(
    "mcore_bridge_mtp",
    "Averages mcore-bridge's multi-token prediction over whole sequences.",
    [
        Target(
            f"{_GPT}._postprocess(self, hidden_states, input_ids, position_ids, labels, ...)",
            around(f"{__name__}:mtp_over_whole_sequences"),
        )
    ],
    framework=Framework("mcore_bridge", "mcore-bridge", oldest="1.6", newest="1.6"),
    fix=Fix([], "Under CP, multi-token prediction averages over each rank's own tokens."),
)


def mtp_over_whole_sequences(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    config = model.config
    if not config.mtp_num_layers or config.context_parallel_size == 1:
        return original(model, *args, **kwargs)
    given = bind(original, (model, *args), kwargs).arguments
    module = sys.modules[original.__module__]
    roll, scaler = module.roll_tensor, module.MTPLossAutoScaler
    cross_entropy, last = model.compute_language_model_loss, SimpleNamespace()

    def roll_and_note(*args: Any, **kwargs: Any) -> Any:
        last.mask, count = roll(*args, **kwargs)  # The mask is rolled after the labels.
        return last.mask, count

    def note_losses(labels: Any, logits: Any) -> Any:
        last.labels, last.losses = labels, cross_entropy(labels, logits)
        return last.losses

    def attach(hidden_states: Any, by_own_counts: Any) -> Any:
        targets = _targets(last.labels, last.mask)
        counts = torch.stack([_targets(given["labels"], given["loss_mask"]).sum(), targets.sum()])
        torch.distributed.all_reduce(counts, group=model.cp_group)
        # What the gradients will be divided by.
        divisor = counts[0] if config.calculate_per_token_loss else config.context_parallel_size
        weight = config.mtp_loss_scaling_factor / config.mtp_unroll_steps * divisor
        return scaler.apply(hidden_states, last.losses * targets * weight / counts[1].clamp(min=1))

    with (
        swapped(module, roll_tensor=roll_and_note, MTPLossAutoScaler=SimpleNamespace(apply=attach)),
        swapped(model, compute_language_model_loss=note_losses),
    ):
        return original(model, *args, **kwargs)


def _targets(labels: Any, mask: Any) -> Any:
    return ((labels != -100) if mask is None else (labels != -100) & mask.bool()).float()
