"""Norms of a hidden dimension that is cut over the grid's y axis."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.te.initialization import remember_marks, restore_marks
from npu_adapter.mcore.tp_2d.collectives import start_gather
from npu_adapter.mcore.tp_2d.grid import Axis, grid_of, require_multiple
from npu_adapter.mcore.tp_2d.shards import Layout, Sharded2D
from npu_adapter.ops.derivatives import first_order_only
from npu_adapter.ops.norm import layer_norm, rms_norm


class _Norm2D(Sharded2D):
    """Takes `[..., H/Y]`. `placement` is `device` and `dtype`."""

    weight: nn.Parameter
    parameter_names: ClassVar[tuple[str, ...]]
    returns_residual = False

    def __init__(self, config: Any, hidden_size: int, eps: float, **placement: Any) -> None:
        super().__init__()
        grid = grid_of(config)
        require_multiple("hidden_size", hidden_size, "tp_y", grid.y.size)
        self.axis, self.eps = grid.y, eps
        self.zero_centered_gamma = config.layernorm_zero_centered_gamma
        self.fp32_residual = config.fp32_residual_connection
        for name in self.parameter_names:
            values = torch.empty(hidden_size // grid.y.size, **placement)
            self.add_shard(name, values, Layout((grid.y,), copies=grid.x))
            # Where MindSpeed builds the other layers, it sums over x what has this mark.
            setattr(getattr(self, name), "2d_tp", True)
        self.reset_parameters()
        remember_marks(self)

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            nn.init.constant_(parameter, name == "weight" and not self.zero_centered_gamma)
        restore_marks(self)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalize(x, *(getattr(self, name) for name in self.parameter_names))

    def normalize(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.shape[-1] != len(weight):
            raise UnsupportedError(
                f"This 2D norm takes {len(weight)} of {len(weight) * self.axis.size} hidden "
                f"values on each rank, but got {x.shape[-1]}. Split the last dimension over tp_y."
            )
        if self.axis.size > 1:
            y = _Normalize.apply(x, weight, bias, self.eps, self.zero_centered_gamma, self.axis)
        elif bias is None:
            y = rms_norm(x, weight, self.eps, self.zero_centered_gamma)
        else:
            y = layer_norm(x, weight, bias, self.eps, self.zero_centered_gamma)
        return y.to(weight.dtype) if self.fp32_residual else y

    def extra_repr(self) -> str:
        return f"{len(self.weight) * self.axis.size}, eps={self.eps}, tp_y={self.axis.size}"


class LayerNorm2D(_Norm2D):
    parameter_names = ("weight", "bias")


class RMSNorm2D(_Norm2D):
    parameter_names = ("weight",)

    def __init__(self, config: Any, hidden_size: int, eps: float, **placement: Any) -> None:
        super().__init__(config, hidden_size, eps, **placement)
        # Megatron's optimizer groups parameters by this mark.
        self.weight.is_rmsnorm_weight = True  # type: ignore[attr-defined]
        remember_marks(self)


class _Normalize(torch.autograd.Function):
    """LayerNorm, or RMSNorm without a bias: in fp32, rounded once, one collective each way."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        zero_centered: bool,
        axis: Axis,
    ) -> Tensor:
        if bias is None:
            mean, variance = None, _mean_over(x.float().square().mean(-1, keepdim=True), axis)
        else:
            mean, variance = _mean_and_variance(x.float(), axis)
        scale = torch.rsqrt(variance + eps)
        ctx.save_for_backward(x, weight, mean, scale)
        ctx.zero_centered, ctx.axis = zero_centered, axis
        y = _standardized(x, mean, scale).mul_(weight.float() + zero_centered)
        return (y if bias is None else y.add_(bias.float())).to(x.dtype)

    @staticmethod
    @first_order_only("A norm under 2D tensor parallelism")
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, scale = ctx.saved_tensors
        z, dy = _standardized(x, mean, scale), dy.float()
        dz = dy * (weight.float() + ctx.zero_centered)
        terms = [dz * z] if mean is None else [dz * z, dz]
        means = _mean_over(torch.stack([t.mean(-1, keepdim=True) for t in terms]), ctx.axis)
        dx = dz - z * means[0]
        if mean is not None:
            dx -= means[1]
        # Autograd rounds each gradient to its input's dtype.
        dweight = (dy * z).sum_to_size(weight.shape)
        dbias = None if mean is None else dy.sum_to_size(weight.shape)
        return dx.mul_(scale), dweight, dbias, None, None, None


def _standardized(x: Tensor, mean: Tensor | None, scale: Tensor) -> Tensor:
    return (x.float() if mean is None else x.float() - mean) * scale


def _mean_over(values: Tensor, axis: Axis) -> Tensor:
    dist.all_reduce(values, group=axis.group)
    return values / axis.size


def _mean_and_variance(x: Tensor, axis: Axis) -> tuple[Tensor, Tensor]:
    # Each shard's variance is taken about its own mean: E[x²] - E[x]² would cancel.
    mean = x.mean(-1, keepdim=True)
    variance = (x - mean).square_().mean(-1, keepdim=True)
    means, variances = start_gather(torch.stack([mean, variance])[None], axis, 0)().unbind(1)
    mean = means.mean(0)
    return mean, (variances + (means - mean).square()).mean(0)
