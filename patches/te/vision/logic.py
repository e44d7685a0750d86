"""The norms and the mask type of Megatron's CLIP encoder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from megatron.core.extensions import transformer_engine as extension
from megatron.core.transformer.enums import AttnMaskType

from npu_adapter.patching import Original, bind


def init_clip(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """``TENorm`` under either spec, as on a GPU host, so that checkpoints have the same keys."""
    call = bind(original, args, kwargs)
    for name in ("ln_pre_impl", "ln_post_impl"):
        if call.arguments[name] is torch.nn.LayerNorm:
            call.arguments[name] = extension.TENorm
    original(*call.args, **call.kwargs)


def local_spec(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Each patch of an image sees all others, as under the TransformerEngine spec."""
    spec = original(*args, **kwargs)
    spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask
    return spec
