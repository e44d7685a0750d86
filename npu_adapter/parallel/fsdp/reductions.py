"""Losses and gradient norms over the whole mesh."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from npu_adapter.errors import UnsupportedError
from npu_adapter.parallel.fsdp.mesh import sizes_of


@torch.no_grad()
def average_loss(loss: Tensor, mesh: DeviceMesh) -> Tensor:
    """Return the mean of `loss` over the ranks that see different tokens, for reporting."""
    sizes = sizes_of(mesh)
    local = loss.full_tensor() if isinstance(loss, DTensor) else loss
    mean = local.to(mesh.device_type, torch.float32, copy=True)
    for name in ("cp", "dp_shard", "dp_replicate"):
        if sizes[name] > 1:
            dist.all_reduce(mean, group=mesh.get_group(name))
            mean /= sizes[name]
    return mean


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, mesh: DeviceMesh, norm_type: float = 2.0
) -> Tensor:
    """Clip by the norm of the whole model's gradient, and return that norm. Every rank calls it.

    Each pipeline stage passes its own parameters. They may lie on different parts of the mesh,
    be plain tensors or be offloaded.
    """
    if not (max_norm >= 0 and norm_type > 0):
        raise UnsupportedError(
            f"max_norm={max_norm} and norm_type={norm_type} define no clipping. Use a max_norm "
            "from 0 up (inf only measures) and a positive norm_type."
        )
    stage_ranks = mesh.size() // sizes_of(mesh)["pp"]
    # Gradients that have equally many copies within a stage, and can share one kernel.
    alike: dict[tuple[int, torch.device, torch.dtype], list[Tensor]] = {}
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        if parameter.grad is not None:
            local, shards = _local_gradient(parameter)
            if local.numel():
                key = (stage_ranks // shards, local.device, local.dtype)
                alike.setdefault(key, []).append(local)

    largest = math.isinf(norm_type)
    total = torch.zeros((), device=mesh.device_type)
    for (copies, _, _), gradients in alike.items():
        norms = _norms(gradients, norm_type).to(total.device)
        if largest:
            total = torch.maximum(total, norms.max())
        else:
            total += norms.pow(norm_type).sum() / copies
    if largest:
        # A collective's maximum may drop a NaN, but keeps infinity.
        total = torch.where(total.isnan(), math.inf, total)
    dist.all_reduce(total, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM)
    norm = total if largest else total.pow(1 / norm_type)

    if math.isfinite(max_norm):
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for (_, device, _), gradients in alike.items():
            torch._foreach_mul_(gradients, scale.to(device))
    return norm


def _local_gradient(parameter: Tensor) -> tuple[Tensor, int]:
    """This rank's part of the gradient, and the number of different parts."""
    gradient = parameter.grad
    assert gradient is not None
    if not isinstance(gradient, DTensor):
        return gradient, 1
    if any(placement.is_partial() for placement in gradient.placements):
        summed = [Replicate() if p.is_partial() else p for p in gradient.placements]
        parameter.grad = gradient = gradient.redistribute(placements=summed)
    splits = zip(gradient.placements, gradient.device_mesh.shape, strict=True)
    return gradient.to_local(), math.prod(size for p, size in splits if not p.is_replicate())


def _norms(gradients: list[Tensor], norm_type: float) -> Tensor:
    if gradients[0].dtype == torch.float32:
        return torch.stack(torch._foreach_norm(gradients, norm_type))
    return torch.stack([torch.linalg.vector_norm(g.float(), norm_type) for g in gradients])
