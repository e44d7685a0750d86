"""What the kernels of sparse attention share: their sizes and limits."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from npu_adapter.ops import guard
from npu_adapter.ops.dsa_kernels.pieces import Piece

PATCH = "dsa_kernels"
LATENT, ROPE, HEAD = 512, 64, 128
#: The keys for a query that the kernels for training take.
COUNTS = range(1024, 8193, 1024)
#: The elements of a temporary in plain torch.
SCORES = 2**28
_MOST_KEYS = 128 * 1024


def kind(piece: Piece, *args: Any) -> Hashable:
    sizes = guard.rounded(piece.rows.ends[-1]), guard.rounded(piece.keys.ends[-1])
    others = ((x.dtype, x.shape[1:]) if isinstance(x, Tensor) else x for x in args)
    return *sizes, len(piece.runs) > 1, *(x for x in others if not isinstance(x, float))


def why_not_half(*tensors: Tensor) -> str | None:
    if tensors[0].device.type != "npu":
        return f"the input is on {tensors[0].device.type}"
    if {tensor.dtype for tensor in tensors} not in ({torch.bfloat16}, {torch.float16}):
        return "the input is not all bfloat16 or all float16"
    return None


def why_not_latent(query: Tensor, key: Tensor) -> str | None:
    if key.shape[1:] != (1, LATENT + ROPE):
        return f"the keys are not absorbed MLA's, of {LATENT} + {ROPE} channels"
    return why_not_half(query, key)


def why_not_trained(piece: Piece, indices: Tensor | None = None) -> str | None:
    if indices is not None and indices.shape[1] not in COUNTS:
        return "the top-k is no multiple of 1024 up to 8192"
    if piece.keys.ends[-1] > _MOST_KEYS:
        return f"a sequence has more than {_MOST_KEYS} tokens"
    return None


def without_rope(tensor: Tensor) -> Tensor:
    return tensor[..., :-ROPE].contiguous()


def rope_of(tensor: Tensor) -> Tensor:
    return tensor[..., -ROPE:].contiguous()
