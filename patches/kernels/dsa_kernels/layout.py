"""Between Megatron's ``[s, b, ...]`` and the kernels' tokens, one sample after the other."""

from __future__ import annotations

from typing import Any

from megatron.core.transformer.enums import AttnBackend
from torch import Tensor

from npu_adapter.ops.dsa_kernels import Indexer, Run
from npu_adapter.ops.fallback import falls_back


def by_token(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).flatten(0, 1)


def by_position(tensor: Tensor, batch: int) -> Tensor:
    return tensor.unflatten(0, (batch, -1)).transpose(0, 1)


def indexer_of(query: Tensor, key: Tensor, weights: Tensor, relu: bool = True) -> Indexer:
    return Indexer(by_token(query), by_token(weights), by_token(key), relu)


def causal(length: int, batch: int) -> tuple[Run, ...]:
    samples = (range(start, start + length) for start in range(0, batch * length, length))
    return tuple(Run(sample, sample) for sample in samples)


def stays_with_megatron(config: Any, reason: str | None) -> bool:
    if config.attention_backend in (AttnBackend.unfused, "unfused"):
        return True
    return falls_back("npu_sparse_flash_attention", reason and f"{reason}, so all scores are held")
