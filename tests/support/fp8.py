"""The reference for FP8: torchao's quantisers, and TransformerEngine's rules for what it lacks."""

import os
import sys
from collections import Counter
from pathlib import Path

import torch
from torch.nn.functional import pad

from tests.support.ranks import ROOT

# ci/setup puts torchao beside the path: transformers would import it in each of its tests.
_FOLDERS = *sys.path, *ROOT.glob(".venv/lib/*/site-packages")
sys.path += [str(path) for each in _FOLDERS if (path := Path(each, "test-references")).is_dir()]

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = "mxfp8", "blockwise", "tensorwise", "delayed"


def as_a5():
    """Call it in a rank. The emulator reads the variable at each use."""
    os.environ["NPU_ADAPTER_CHIP"] = "A5"


def launched():
    from npu_adapter import emulator

    launches = emulator.usage().launches
    return Counter({name: n for name, n in launches.items() if "quant" in name})


def saturated(x, scale, dtype):
    from torchao.float8.float8_utils import to_fp8_saturated

    return to_fp8_saturated(x.float() * scale, dtype)


def quantized(recipe, x, dtype, is_weight=False):
    """A matrix that is summed over its columns: its FP8 values, and the scale of each."""
    from torchao.float8.float8_utils import amax_to_scale
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    height, width = x.shape
    if recipe == "tensorwise":
        scale = amax_to_scale(x.abs().max(), dtype)
        return saturated(x, scale, dtype), scale.reciprocal().expand(x.shape)
    x = pad(x.float(), (0, -width % 128, 0, -height % 128 * is_weight)).contiguous()
    if recipe == "mxfp8":
        scale, data = to_mx(x, dtype, 32, ScaleCalculationMode.RCEIL)
        return data[:height, :width], scale.float().repeat_interleave(32, 1)[:height, :width]
    rows = 128 if is_weight else 1
    amax = x.abs().view(-1, rows, x.shape[1] // 128, 128).amax((1, 3))
    scale = amax_to_scale(amax, dtype, round_scales_to_power_of_2=True)
    scale = scale.repeat_interleave(rows, 0).repeat_interleave(128, 1)
    return saturated(x, scale, dtype)[:height, :width], scale.reciprocal()[:height, :width]


class History:
    """One tensor's delayed scaling, as `kernel_bulk` in TransformerEngine's delayed_scaling.cu."""

    def __init__(self, dtype, length=1, algorithm="most_recent", margin=0):
        self.top, self.algorithm = torch.finfo(dtype).max / 2**margin, algorithm
        self.scale, self.maxima = torch.tensor(1.0), [0.0] * length

    def update(self):
        latest, *older = self.maxima
        if latest:
            amax = latest if self.algorithm == "most_recent" else max([latest, *older])
            self.maxima = [0.0, *[*older, latest][1:]]
            if amax < torch.inf:
                self.scale = torch.tensor(self.top) / torch.tensor(amax)


class Linear:
    """The three matmuls of one weight. `format` is Megatron's --fp8-format."""

    def __init__(self, recipe, format="hybrid", **rule):
        self.recipe = recipe
        self.dtypes = {"x": E4M3, "w": E4M3, "dy": E5M2 if format == "hybrid" else E4M3}
        self.histories = {role: History(dtype, **rule) for role, dtype in self.dtypes.items()}

    def rounded(self, role, x):
        """Both operands: summed over its columns, and over its rows."""
        if not x.numel():
            return x.double(), x.double()
        dtype, history = self.dtypes[role], self.histories[role]
        if self.recipe == "delayed":
            history.maxima[0] = max(history.maxima[0], x.abs().max().item())
            values = saturated(x, history.scale, dtype).double() * history.scale.reciprocal()
            return values, values
        pairs = (quantized(self.recipe, each, dtype, role == "w") for each in (x, x.t()))
        across, down = (data.double() * scale for data, scale in pairs)
        return across, down.t()

    def start_step(self, weight):
        self.weight = self.rounded("w", weight.detach())

    def forward(self, x):
        across, down = self.rounded("x", x)
        return across @ self.weight[0].t(), down

    def backward(self, dy, saved):
        across, down = self.rounded("dy", dy)
        return across @ self.weight[1], down.t() @ saved

    def update(self):
        for history in self.histories.values():
            history.update()


class _InStock(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, linear):
        y, ctx.saved = linear.forward(x.flatten(0, -2))
        ctx.linear, ctx.shape = linear, x.shape
        return y.to(x.dtype).view(*x.shape[:-1], len(weight)).clone()

    @staticmethod
    def backward(ctx, dy):
        dx, dw = ctx.linear.backward(dy.flatten(0, -2), ctx.saved)
        return dx.to(dy.dtype).view(ctx.shape), dw.to(dy.dtype), None


def round_stock_linears(layers, recipe):
    """Make Megatron's own linears on one rank compute as FP8 does. Return (module, `Linear`)s."""
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    found = []
    for module in layers.modules():
        if isinstance(module, ColumnParallelLinear | RowParallelLinear):

            def forward(x, module=module, linear=(linear := Linear(recipe))):  # noqa: B008
                y = _InStock.apply(x, module.weight, linear)
                is_added = module.bias is not None and not module.skip_bias_add
                return (y + module.bias, None) if is_added else (y, module.bias)

            module.forward = forward
            found.append((module, linear))
    return found
