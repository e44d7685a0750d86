"""Where Megatron takes a pack's real lengths for the places of its tokens."""

from __future__ import annotations

import copy
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.mcore.attention.dot_product import packing_of
from npu_adapter.ops.attention import Packing
from npu_adapter.parallel.context.order import zigzag_positions
from npu_adapter.patching import Original, bind


def by_padded_lengths(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    if (given := call.arguments["packed_seq_params"]) is not None:
        packed = call.arguments["packed_seq_params"] = copy.copy(given)
        for name in ("cu_seqlens_q", "cu_seqlens_kv"):
            if (padded := getattr(given, f"{name}_padded")) is not None:
                setattr(packed, name, padded)
    return original(*call.args, **call.kwargs)


def postprocess(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    if not (self.config.mtp_num_layers and self.post_process):
        return original(self, *args, **kwargs)
    call = bind(original, (self, *args), kwargs)
    _drop_padding(call.arguments, self.cp_group)
    return original(*call.args, **call.kwargs)


def process_mtp_loss(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    _drop_padding(call.arguments, call.arguments["cp_group"])
    return original(*call.args, **call.kwargs)


def _drop_padding(given: dict[str, Any], group: dist.ProcessGroup | None) -> None:
    """The model adds this loss itself, so no mask in the caller's loss function reaches it."""
    targets = given.get("input_ids") if given["labels"] is None else given["labels"]
    packed, mask = given["packed_seq_params"], given["loss_mask"]
    if targets is None or (packing := packing_of(packed)) is None:
        return
    group = packed.cp_group or group
    ranks = group.size() if group else 1
    if (is_real := _real_tokens(packing, targets.shape[-1] * ranks)).all():
        return
    if group and ranks > 1:
        is_real = is_real[zigzag_positions(packing.query_ends, ranks)[group.rank()]]
    mask = torch.ones_like(targets) if mask is None else mask
    given["loss_mask"] = mask * is_real.to(mask)


def _real_tokens(packing: Packing, tokens: int) -> Tensor:
    is_real = torch.zeros(tokens, dtype=torch.bool, device="cpu")
    for number, (start, end) in enumerate(pairwise([0, *packing.query_ends])):
        is_real[start : start + packing.query_lengths[number] if packing.query_lengths else end] = 1
    return is_real
