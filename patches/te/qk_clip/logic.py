"""The largest attention logit of each head, since Megatron last took it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def forward(
    original: Callable[..., Tensor], self: Any, query: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if _is_asked(self.config) and self.current_max_attn_logits is None:
        self.current_max_attn_logits = no_logits_yet(query)
    return original(self, query, *args, **kwargs)


def no_logits_yet(query: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return query.new_full(query.shape[-2:-1], -torch.inf, dtype=torch.float32)


def clip_qk(original: Callable[..., float], model: Any, log_max_only: bool = False) -> float:
    """Only clipping starts a new maximum, so a mere log would show that of the whole run."""
    largest = original(model, log_max_only)
    for chunk in model if log_max_only else ():
        for module in chunk.module.modules():
            if getattr(module, "current_max_attn_logits", None) is not None:
                module.current_max_attn_logits = None
    return largest


def check_config(config: Any) -> None:
    """Megatron checks the numbers together with TransformerEngine's version, which is hidden."""
    if not _is_asked(config):
        return
    if config.qk_clip and not (0 < config.qk_clip_alpha < 1 and config.qk_clip_threshold > 0):
        raise ValueError(
            f"qk_clip_alpha is {config.qk_clip_alpha} and qk_clip_threshold is "
            f"{config.qk_clip_threshold}. Set the first between 0 and 1, and the second above 0."
        )


def _is_asked(config: Any) -> bool:
    return getattr(config, "qk_clip", False) or getattr(config, "log_max_attention_logit", False)
