"""mcore_adapter's loss, packs and LoRA on our layers."""

from __future__ import annotations

from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.te.initialization import remember_marks
from npu_adapter.patching import Original

_IGNORED_LABEL = -100


def megatrons_loss(original: Original, model: Any, labels: Tensor, logits: Tensor) -> Tensor:
    from megatron.core.models.gpt import GPTModel

    return GPTModel.compute_language_model_loss(model, labels, logits)


def with_aligned_documents(original: Original, trainer: Any, inputs: dict[str, Any]) -> Any:
    """Pad each document to a length that the ranks can share. Its mask numbers them from 1."""
    config, mask = trainer.model.config, inputs.get("attention_mask")
    tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
    if (
        config.context_parallel_size == 1
        or mask is None
        or any(tensor.shape != mask.shape for tensor in tensors.values())
        or not _may_change_length(config)
    ):
        return original(trainer, inputs)
    unit = 2 * config.context_parallel_size
    unit *= config.tensor_model_parallel_size if config.sequence_parallel else 1
    sources, numbers, width = [], [], mask.shape[1]
    rows = [(row, run) for row, line in enumerate(mask.tolist()) for run in _documents(line)]
    for number, (row, places) in enumerate(rows, 1):
        padded = [row * width + place for place in places] + [-1] * (-len(places) % unit)
        sources += padded
        numbers += [number] * len(padded)
    if not sources:
        return original(trainer, inputs)
    index = torch.tensor(sources, device=mask.device)
    aligned = {key: t.flatten()[index.clamp(min=0)][None] for key, t in tensors.items()}
    for key, fill in ("labels", _IGNORED_LABEL), ("loss_mask", 0):
        if key in aligned:
            aligned[key] = aligned[key].masked_fill(index < 0, fill)
    aligned["attention_mask"] = mask.new_tensor([numbers])
    return original(trainer, {**inputs, **aligned})


def _documents(numbers: list[int]) -> list[list[int]]:
    runs = groupby(range(len(numbers)), numbers.__getitem__)
    return [list(places) for number, places in runs if number]


def _may_change_length(config: Any) -> bool:
    """Pipeline stages, and experts that gather their tokens, count on one length."""
    gathers = config.num_moe_experts and config.moe_token_dispatcher_type == "allgather"
    return config.variable_seq_lengths or not (config.pipeline_model_parallel_size > 1 or gathers)


def with_adapters_like_the_layer(
    original: Original, lora: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    """Size an adapter as its layer, and count once the gradient of the half that ranks share."""
    from npu_adapter.mcore.te.base import LinearBase

    base = lora.base_layer
    if not isinstance(lora.base_layer, LinearBase):  # A router.
        return original(lora, adapter_name, *args, **kwargs)
    if lora.is_expert and lora.tp_size not in (1, lora.config.tensor_model_parallel_size):
        raise UnsupportedError(
            "mcore_adapter's LoRA on experts needs an expert_tensor_parallel_size that is 1, or "
            "equal to tensor_model_parallel_size: otherwise nothing sums the shared gradients."
        )
    # PEFT has read the sizes of the whole layer, which TransformerEngine does not show.
    lora.in_features, lora.out_features = base.in_features, base.out_features
    original(lora, adapter_name, *args, **kwargs)
    if lora.tp_size == 1:
        return None
    a, b = lora.lora_A[adapter_name], lora.lora_B[adapter_name]
    is_row = type(lora).__name__ == "LoraRowParallelLinear"
    if lora.is_expert:
        _sum_over_tensor_ranks(b if is_row else a, True)
    elif lora.sequence_parallel and base.parallel_mode == "row":
        _sum_over_tensor_ranks(b, False)  # It sees the whole sequence, and its whole gradient.
    elif lora.sequence_parallel and base.parallel_mode == "column":
        b.disable_grad_reduce = True  # The gather before the adapter sums in its backward.
    return None


def _sum_over_tensor_ranks(linear: nn.Module, is_partial: bool) -> None:
    for parameter in linear.parameters():
        vars(parameter)["sequence_parallel"] = is_partial
    remember_marks(linear)
