"""verl's ``use_fused_kernels``: log-probabilities and entropy without ever holding all logits.

Upstream's kernel is Triton for NVIDIA cards. This one walks the vocabulary in blocks of matmuls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.patching import Original

# A block of logits takes 256 MiB in fp32.
_BLOCK_ELEMENTS, _BLOCK_MULTIPLE = 2**26, 128
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda values: values,
    "sum": torch.sum,
    "mean": torch.mean,
}


def linear_cross_entropy(
    original: Original,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Return each token's log-probability and entropy. The group splits the vocabulary.

    As upstream's, the gradient of `hidden` is this rank's share, which the caller sums.
    """
    if reduction.lower() not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}. Choose from {', '.join(_REDUCTIONS)}.")
    rows, labels = hidden.reshape(-1, hidden.shape[-1]), labels.reshape(-1)
    if len(rows) != len(labels):
        raise ValueError(f"There are {len(rows)} hidden states for {len(labels)} labels.")
    group = dist_process_group
    if group is not None and dist.get_world_size(group) == 1:
        group = None
    log_probs, entropy = _LogProbsAndEntropy.apply(rows, weight, labels, temperature, group)
    return _REDUCTIONS[reduction.lower()](log_probs), entropy


def _blocks(
    rows: Tensor, weight: Tensor, labels: Tensor, temperature: float, group: Any
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yield a span of the vocabulary, its logits, each label's column, and whether it is there."""
    first = 0 if group is None else dist.get_rank(group) * len(weight)
    width = max(_BLOCK_ELEMENTS // max(len(rows), 1) // _BLOCK_MULTIPLE, 1) * _BLOCK_MULTIPLE
    for start in range(0, len(weight), width):
        span = slice(start, start + width)
        logits = (rows @ weight[span].T).float().div_(temperature)
        offsets = labels.unsqueeze(1) - (first + start)
        columns = offsets.clamp(0, logits.shape[1] - 1)
        yield span, logits, columns, columns == offsets


class _LogProbsAndEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, labels: Tensor, temperature: float, group: Any
    ) -> tuple[Tensor, Tensor]:
        peaks, masses, moments, chosen = [], [], [], []
        for _, logits, columns, is_here in _blocks(rows, weight, labels, temperature, group):
            peaks.append(logits.amax(1))
            exponentials = (logits - peaks[-1].unsqueeze(1)).exp_()
            masses.append(exponentials.sum(1))
            moments.append(exponentials.mul_(logits).sum(1))
            chosen.append((logits.gather(1, columns) * is_here).squeeze(1))
        block_peaks = torch.stack(peaks)
        peak = block_peaks.amax(0)
        if group is not None:
            dist.all_reduce(peak, dist.ReduceOp.MAX, group)
        scales = (block_peaks - peak).exp()
        parts = torch.stack(masses) * scales, torch.stack(moments) * scales, torch.stack(chosen)
        sums = torch.stack(parts).sum(1)
        if group is not None:
            dist.all_reduce(sums, group=group)
        mass, moment, label_logit = sums
        log_mass, mean_logit = peak + mass.log(), moment / mass
        ctx.save_for_backward(rows, weight, labels, log_mass, mean_logit)
        ctx.options = temperature, group
        return label_logit - log_mass, log_mass - mean_logit

    @staticmethod
    @first_order_only("The fused linear cross entropy")
    def backward(ctx: Any, of_log_probs: Tensor, of_entropy: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, labels, *statistics = ctx.saved_tensors
        temperature, group = ctx.options
        log_mass, mean_logit, of_log_probs, of_entropy = (
            column.unsqueeze(1) for column in (*statistics, of_log_probs, of_entropy)
        )
        for_rows = torch.zeros_like(rows, dtype=torch.float32)
        for_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for span, logits, columns, is_here in _blocks(rows, weight, labels, temperature, group):
            probabilities = (logits - log_mass).exp_()
            # d entropy = -p (logit - mean logit), and d log-probability = one-hot - p.
            gradient = logits.sub_(mean_logit).mul_(-of_entropy).sub_(of_log_probs)
            gradient.mul_(probabilities).scatter_add_(1, columns, of_log_probs * is_here)
            gradient = gradient.div_(temperature).to(weight.dtype)
            for_rows += gradient @ weight[span]
            if for_weight is not None:
                for_weight[span] = gradient.T @ rows
        return for_rows.to(rows.dtype), for_weight, None, None, None
