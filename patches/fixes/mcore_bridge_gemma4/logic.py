"""Gemma 4's config, per-layer inputs and images."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.patching import Original, Overlay, swapped


def with_the_published_sizes(original: Original, hf_config: Any) -> Any:
    """transformers turns them into each layer's own config, and hides them."""
    text: Any = getattr(hf_config, "text_config", None)
    if hf_config.model_type in ("gemma4", "gemma4_unified") and not hasattr(
        text, "global_head_dim"
    ):
        full = text.per_layer_config["full_attention"]
        text.global_head_dim = full.head_dim
        text.num_global_key_value_heads = full.num_key_value_heads
        text.allow_global_per_layer_attribute_access = True
    return original(hf_config)


def build_the_text_model(
    original: Original, model: Any, config: Any, *args: Any, **kwargs: Any
) -> None:
    text = config.hf_config.text_config
    has_masks = text.use_bidirectional_attention == "vision" and _is_unfused(config)
    if config.context_parallel_size > 1 and (has_masks or text.hidden_size_per_layer_input):
        raise UnsupportedError(
            "mcore-bridge cannot split Gemma 4's per-layer inputs, or its masks for images, over "
            "the ranks of context parallelism. Set --context_parallel_size 1."
        )
    # What it changes for this job stays in a copy.
    with swapped(config.hf_config, text_config=copy.copy(text)):
        original(model, config, *args, **kwargs)
    if norm := getattr(model, "per_layer_projection_norm", None):
        # Each rank applies it to the whole sequence, so its gradient must not be summed.
        norm.weight.sequence_parallel = False
        model.embed_tokens_per_layer.register_forward_hook(
            functools.partial(_without_gradient_for, text.pad_token_id)
        )


def _without_gradient_for(
    pad: int | None, table: Any, inputs: tuple[Tensor], rows: Tensor
) -> Tensor:
    """Images' tokens look up the padding's row, which transformers keeps as it is."""
    return rows if pad is None else torch.where((inputs[0] == pad)[..., None], rows.detach(), rows)


def bidirectional_in_the_window(
    original: Original, model: Any, masks: dict[str, Tensor], mm_token_type_ids: Tensor | None
) -> None:
    causal = masks["full_attention"]
    if mm_token_type_ids is not None:
        if causal is None:  # On an NPU, ms-swift leaves the mask to the kernel.
            *batch, length = mm_token_type_ids.shape
            ones = mm_token_type_ids.new_ones(length, length, dtype=torch.bool)
            causal = ones.triu(1).expand(*batch, 1, -1, -1)
            masks.update(full_attention=causal, sliding_attention=causal)
        # 1 and 2 are images and videos. It would take sound for one too.
        mm_token_type_ids = mm_token_type_ids.masked_fill(mm_token_type_ids > 2, 0)
    original(model, masks, mm_token_type_ids)
    too_old = causal.new_ones(causal.shape[-2:]).tril(-model.text_config.sliding_window)
    masks.update(full_attention=causal, sliding_attention=masks["sliding_attention"] | too_old)


def embed_images(original: Original, vit: Any, *args: Any, **kwargs: Any) -> Any:
    if (
        vit.hf_config.text_config.use_bidirectional_attention == "vision"
        and not _is_unfused(vit.config)
        and any(kwargs.get(name) is not None for name in ("pixel_values", "pixel_values_videos"))
    ):
        raise UnsupportedError(
            "This Gemma 4 attends in both directions within an image, which mcore-bridge does "
            "with one backend only. Add --attention_backend unfused."
        )
    getters = ("get_image_features", "get_video_features")
    joined = {name: functools.partial(_joined, getattr(vit.model_cls, name)) for name in getters}
    with swapped(vit, model_cls=Overlay(vit.model_cls, **joined)):
        return original(vit, *args, **kwargs)


def _joined(get_features: Any, *args: Any, **kwargs: Any) -> Any:
    """Newer releases of transformers return a tensor for each image."""
    output = get_features(*args, **kwargs)
    if not isinstance(output.pooler_output, Tensor):
        output.pooler_output = torch.cat(output.pooler_output)
    return output


def _is_unfused(config: Any) -> bool:
    return config.attention_backend.name == "unfused"
