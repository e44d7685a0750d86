"""What Hugging Face models need beyond plain modules. transformers is imported only for them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.parallel.context.distributed_attention import DistributedAttention

_IGNORED_LABEL = -100
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
# SDPA would drop these, or apply them to the wrong heads.
_UNSUPPORTED_ARGUMENTS = ("softcap", "s_aux", "position_bias")


def is_model(model: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(model, base)


def train_without_cache(model: nn.Module) -> None:
    """A recomputed block would add its keys to the generation cache a second time."""

    def hook(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict]:
        return args, {**kwargs, "use_cache": False} if torch.is_grad_enabled() else kwargs

    model.register_forward_pre_hook(hook, with_kwargs=True)


def whole_sequence_inputs(
    model: Any, batch: dict[str, Any], tokens: Tensor, ranks: int
) -> dict[str, Any]:
    """Add to `batch` what the model would otherwise work out, wrongly, from a part of it."""
    batch = {**batch, "use_cache": False}
    positions, mask = batch.get("position_ids"), batch.get("attention_mask")
    if positions is None:
        batch["position_ids"] = torch.arange(tokens.shape[1], device=tokens.device)[None]
    elif mask is None and bool((positions.diff() != 1).any()):
        raise UnsupportedError(
            "position_ids describe packed documents, whose borders a part of the sequence does "
            "not show. Add a boolean attention_mask of shape [batch, 1, sequence, sequence]."
        )
    if (labels := batch.get("labels")) is None:
        return batch
    if getattr(model, "loss_type", None) != "ForCausalLM":
        raise UnsupportedError(
            f"the loss of {type(model).__name__} cannot be computed on a part of the sequence. "
            "Pass its targets under another key than 'labels', and compute the loss yourself."
        )
    if batch.get("shift_labels") is None:
        batch["shift_labels"] = nn.functional.pad(labels[:, 1:], (0, 1), value=_IGNORED_LABEL)
    # The mean over the ranks is then the mean over the tokens, however those are spread.
    count = batch.get("num_items_in_batch")
    count = (batch["shift_labels"] != _IGNORED_LABEL).sum() if count is None else count
    return {**batch, "num_items_in_batch": count / ranks}


@contextmanager
def attention_over(model: Any, group: dist.ProcessGroup) -> Iterator[None]:
    """Run the model's attention through `DistributedAttention`, with masks of the whole."""
    from transformers import AttentionInterface, AttentionMaskInterface

    if not getattr(model, "_supports_attention_backend", False):
        raise UnsupportedError(
            f"{type(model).__name__} does not take its attention from transformers' "
            "AttentionInterface, so it cannot be context parallel. Build the mesh with context=1."
        )
    if mixers := set(getattr(model.config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise UnsupportedError(
            f"layers of the type {', '.join(sorted(mixers))} would see only a part of the "
            "sequence. Build the mesh with context=1."
        )
    sdpa, sdpa_mask = AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]

    def local(query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor:
        # Counted anew, since the exchange may have copied key-value heads.
        layer = SimpleNamespace(num_key_value_groups=query.shape[2] // key.shape[2])
        return sdpa(layer, *(t.transpose(1, 2) for t in (query, key, value)), mask, **options)[0]

    distributed = DistributedAttention(local, group)

    def attention(module: nn.Module, *tensors: Any, **options: Any) -> tuple[Tensor, None]:
        if unserved := [name for name in _UNSUPPORTED_ARGUMENTS if options.get(name) is not None]:
            raise UnsupportedError(
                f"attention with {unserved[0]} cannot be context parallel. Build the mesh with "
                "context=1."
            )
        mask = tensors[3] if len(tensors) > 3 else options.get("attention_mask")
        causal = options.get("is_causal")
        output = distributed(
            *(tensor.transpose(1, 2) for tensor in tensors[:3]),
            mask,
            dropout=options.get("dropout", 0.0),
            scaling=options.get("scaling"),
            is_causal=getattr(module, "is_causal", True) if causal is None else causal,
        )
        return output, None

    def whole_mask(*, q_length: int, kv_length: int, **options: Any) -> Tensor | None:
        length = q_length * group.size()
        return sdpa_mask(q_length=length, kv_length=length, **options)

    name, before = f"npu_adapter_context_{id(group)}", model.config._attn_implementation
    # Registering anew on each step would make compiled blocks compile again.
    if name not in AttentionInterface():
        AttentionInterface.register(name, attention)
        AttentionMaskInterface.register(name, whole_mask)
    model.config._attn_implementation = name
    try:
        yield
    finally:
        model.config._attn_implementation = before
