"""Gives a layer the recorded input and gradient, and experts the recorded routes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from npu_adapter.comparing.documents import Catalogue, documents_of
from npu_adapter.comparing.files import Field, Step
from npu_adapter.comparing.micro_batches import MicroBatch

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def stored(rows: Tensor) -> np.ndarray:
    """numpy has no bfloat16, so its bits are kept as integers."""
    rows = rows.detach().to("cpu", copy=True)
    return (rows.view(torch.int16) if rows.dtype == torch.bfloat16 else rows).numpy()


def _restored(rows: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(rows)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor


class Replay:
    """One step of the other side."""

    def __init__(self, step: Step) -> None:
        self._step, self._fields = step, dict[str, Field]()
        self._catalogue = Catalogue(documents_of(step))
        self._watched = set(step.field("watched").at.tolist())
        self.unit = step.facts[0]["unit"]
        self._has_inputs = step.facts[0]["has_inputs"]

    def recognise(self, batch: MicroBatch) -> None:
        for document in batch.documents:
            if same := self._catalogue.beginning(batch.tokens[document]):
                own = slice(document.start, document.start + same[0].length)
                batch.source[own] = same[0].at
                batch.watched[own] = any(each.start in self._watched for each in same)
                # Equal tokens may have other labels or weights, and so other gradients.
                batch.replayed[own] = batch.watched[own] & (len(same) == 1) & self._has_inputs

    def find(self, name: str, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if name not in self._fields:
            self._fields[name] = self._step.field(name).unique()
        return self._fields[name].find(sources)

    def put(self, name: str, sources: np.ndarray, tensor: Tensor, factor: float = 1) -> Tensor:
        """A copy of `tensor`, with the recorded rows."""
        found, rows = self.find(name, sources)
        result = tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        if found.any() and rows.shape[1] == tensor.shape[-1]:
            recorded = (_restored(rows).float() * factor).to(tensor.dtype)
            result.view(len(sources), -1)[torch.from_numpy(found)] = recorded
        return result.to(tensor.device)


class Replaced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, value: Any, gradient: Any) -> Tensor:
        ctx.gradient = gradient
        return value(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient(gradient), None, None


def can_reroute(config: Any) -> bool:
    """A router that drops tokens or balances by Sinkhorn chooses by the whole micro-batch."""
    return (
        config.moe_router_score_function in _SCORES
        and config.moe_expert_capacity_factor is None
        and config.moe_router_load_balancing_type != "sinkhorn"
    )


def rerouted(router: Any, hidden: Tensor, own: Any, routes: np.ndarray) -> tuple[Tensor, Tensor]:
    """Tokens whose `routes` are not their `own` get this router's scores for those experts."""
    config, (probs, chosen) = router.config, own
    wanted = torch.from_numpy(routes).to(chosen.device)
    logits = router.gating(hidden).view(probs.shape).float()
    scores = _SCORES[config.moe_router_score_function](logits) * wanted
    is_softmax = config.moe_router_score_function == "softmax"
    if not config.moe_router_pre_softmax if is_softmax else config.moe_router_topk > 1:
        scores = scores / (scores.sum(-1, keepdim=True) + 1e-20)
    scores = (scores * (config.moe_router_topk_scaling_factor or 1)).to(probs.dtype)
    return torch.where((wanted != chosen).any(-1, keepdim=True), scores, probs), wanted
