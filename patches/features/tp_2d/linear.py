"""A transformer layer's four linears, each with its weight cut both ways over the grid.

Each gathers its input along one axis, multiplies, and reduce-scatters along the other:

    QKV         [s/X, b, H/Y]   ->  [s, b, E/XY]
    projection  [s, b, E/XY]    ->  [s/X, b, H/Y]
    fc1         [s/X, b, H/Y]   ->  [s/Y, b, E/X]
    fc2         [s/Y, b, E/X]   ->  [s/X, b, H/Y]

QKV scatters heads where fc1 scatters tokens. That is the layout which Ulysses' all-to-all over y
would reach from `[s/Y, b, E/X]`, without the all-to-all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.te.extra_state import KEY, ExtraState
from npu_adapter.mcore.te.initialization import placement, remember_marks, restore_marks
from npu_adapter.mcore.te.norm import build_norm
from npu_adapter.mcore.tp_2d.collectives import reduce_scatter, start_gather, start_reduce_scatter
from npu_adapter.mcore.tp_2d.grid import Axis, grid_of, require_multiple
from npu_adapter.mcore.tp_2d.shards import Layout, Sharded2D
from npu_adapter.ops.derivatives import first_order_only

_TOKENS, _FEATURES = 0, -1


class _Linear2D(ExtraState, Sharded2D):
    """Holds `[out/|gather|, in/|reduce|]`. Takes the arguments of Megatron's parallel linears."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    axes: str
    gathered, scattered = _TOKENS, _TOKENS
    has_norm = False

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        config: Any,
        init_method: Callable[[Tensor], Any],
        bias: bool,
        skip_bias_add: bool,
        stride: int = 1,
        tp_group: Any = None,
        **_: Any,
    ) -> None:
        super().__init__()
        self.config = config = getattr(config, "model_config", config)
        self.input_size, self.output_size = input_size, output_size
        self.skip_bias_add = skip_bias_add
        self._init_method, self._stride = init_method, stride
        grid = grid_of(config)
        _require_same_ranks(tp_group, grid.whole)
        self.gather_axis, self.reduce_axis = (getattr(grid, name) for name in self.axes)
        rows, columns = self.gather_axis, self.reduce_axis
        require_multiple(
            "a linear's outputs", output_size // stride, f"tp_{self.axes[0]}", rows.size
        )
        require_multiple("a linear's inputs", input_size, f"tp_{self.axes[1]}", columns.size)

        if self.has_norm:
            self._adopt_norm()
        weight = torch.empty(
            output_size // rows.size, input_size // columns.size, **placement(config)
        )
        self.add_shard("weight", weight, Layout((rows, columns)), stride)
        if bias:
            zeros = torch.zeros(len(weight), **placement(config))
            self.add_shard("bias", zeros, Layout((rows,), copies=columns), stride)
        else:
            self.register_parameter("bias", None)
        remember_marks(self)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.config.perform_initialization and not self.weight.is_meta:
            self._initialize(self.weight.detach(), self._init_method, self._stride)
        for name, parameter in self.named_parameters(recurse=False):
            if name != "weight":
                is_one = (
                    name == "layer_norm_weight" and not self.config.layernorm_zero_centered_gamma
                )
                nn.init.constant_(parameter, is_one)
        restore_marks(self)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.has_norm:
            x = self._normalize(x, *(getattr(self, name) for name in self._norm_parameters))
        if not torch.is_autocast_enabled("npu"):
            # The residual stream may be fp32.
            x = x.to(self.weight.dtype)
        partial = _GatheredProduct.apply(x, self.weight, self.gather_axis, self.gathered)
        y = reduce_scatter(self._arranged(partial), self.reduce_axis, self.scattered)
        if self.bias is None:
            return y, None
        bias = self.bias
        if self.scattered == _FEATURES:
            bias = self._arranged(bias).chunk(self.reduce_axis.size)[self.reduce_axis.index]
        return (y, bias) if self.skip_bias_add else (y + bias.to(y.dtype), None)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Sequence[Any] = (), metadata: Any = None
    ) -> dict[str, Any]:
        from megatron.core.transformer.utils import make_sharded_object_for_checkpoint

        key = prefix + KEY
        return {
            **super().sharded_state_dict(prefix, sharded_offsets, metadata),
            key: make_sharded_object_for_checkpoint(self.get_extra_state(), key, sharded_offsets),
        }

    def backward_dw(self) -> None:
        """No weight gradient is ever put off."""

    def extra_repr(self) -> str:
        return (
            f"in_features={self.input_size}, out_features={self.output_size}, "
            f"bias={self.bias is not None}, shard={tuple(self.weight.shape)}"
        )

    def _arranged(self, features: Tensor) -> Tensor:
        return features

    def _adopt_norm(self) -> None:
        config = self.config
        norm: Any = build_norm(
            config, self.input_size, config.layernorm_epsilon, **placement(config)
        )
        self._normalize = norm.normalize
        self._norm_parameters = [f"layer_norm_{name}" for name in norm.layouts]
        for name, layout in norm.layouts.items():
            self.add_shard(f"layer_norm_{name}", getattr(norm, name), layout)

    def _initialize(self, weight: Tensor, init_method: Any, stride: int) -> None:
        from megatron.core.tensor_parallel import get_cuda_rng_tracker

        if not self.config.use_cpu_initialization:
            with get_cuda_rng_tracker().fork():
                init_method(weight)
            return
        # As in Megatron, all ranks draw the whole weight: a seed gives one model in any layout.
        whole = torch.empty(self.output_size, self.input_size, dtype=torch.float32, device="cpu")
        init_method(whole)
        rows, columns = self.gather_axis, self.reduce_axis
        tiles = whole.view(stride, rows.size, -1, columns.size, weight.shape[1])
        weight.copy_(tiles[:, rows.index, :, columns.index].flatten(0, 1))


class UpLinear2D(_Linear2D):
    axes = "xy"


class DownLinear2D(_Linear2D):
    axes = "yx"


class ProjectionLinear2D(_Linear2D):
    axes = "yx"
    gathered = _FEATURES


class QkvLinear2D(_Linear2D):
    """With fewer KV heads than ranks, several ranks of a y-group receive the same one."""

    axes = "xy"
    scattered = _FEATURES

    def __init__(self, input_size: int, output_size: int, *, config: Any, **options: Any) -> None:
        # Attention's config and `output_size` count the copies; the weight does not.
        groups = config.model_config.num_query_groups
        copied = 2 * config.kv_channels * (config.num_query_groups - groups)
        super().__init__(input_size, output_size - copied, config=config, **options)
        self.kv_copies = config.num_query_groups // groups

    def _arranged(self, features: Tensor) -> Tensor:
        """Turn each group's `q0 q1 k v` into `q0 k v q1 k v`, so that it splits evenly."""
        if self.kv_copies == 1:
            return features
        config = self.config
        groups = features.unflatten(-1, (config.num_query_groups // self.gather_axis.size, -1))
        queries = config.kv_channels * config.num_attention_heads // config.num_query_groups
        gates = [queries] if getattr(config, "attention_output_gate", False) else []
        *per_head, kv = groups.split([queries, *gates, 2 * config.kv_channels], -1)
        parts = [part.unflatten(-1, (self.kv_copies, -1)) for part in per_head]
        copies = kv.unsqueeze(-2).expand(*kv.shape[:-1], self.kv_copies, -1)
        return torch.cat([*parts, copies], -1).flatten(-3)


class FusedUpLinear2D(UpLinear2D):
    has_norm = True


class FusedQkvLinear2D(QkvLinear2D):
    has_norm = True


class _GatheredProduct(torch.autograd.Function):
    """Keeps only this rank's part of the input, and gathers again for the weight's gradient."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="npu")
    def forward(ctx: Any, part: Tensor, weight: Tensor, axis: Axis, dim: int) -> Tensor:
        ctx.save_for_backward(part if ctx.needs_input_grad[1] else None, weight)
        ctx.axis, ctx.dim = axis, dim
        return start_gather(part, axis, dim)().matmul(weight.t())

    @staticmethod
    @first_order_only("A linear layer under 2D tensor parallelism")
    @torch.amp.custom_bwd(device_type="npu")
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        part, weight = ctx.saved_tensors
        dx = dweight = None
        # Each collective runs while the other gradient is multiplied.
        whole = None if part is None else start_gather(part, ctx.axis, ctx.dim)
        if ctx.needs_input_grad[0]:
            dx = start_reduce_scatter(dy.matmul(weight), ctx.axis, ctx.dim)
        if whole:
            dweight = dy.flatten(0, -2).t().matmul(whole().flatten(0, -2))
        return dx() if dx else None, dweight, None, None


def _require_same_ranks(given: Any, whole: Axis) -> None:
    if given is None:
        return
    ranks, expected = (dist.get_process_group_ranks(group) for group in (given, whole.group))
    if ranks != expected:
        raise UnsupportedError(
            f"2D tensor parallelism lays its grid over initialize_model_parallel's group "
            f"{expected}, but the model was given the group {ranks}. Use that one, or turn off "
            "tp_2d."
        )
