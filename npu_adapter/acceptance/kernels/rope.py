"""``npu_rotary_mul`` and its backward."""

from __future__ import annotations

from functools import partial

import torch
import torch_npu
from torch import Tensor

from npu_adapter.acceptance.comparison import bf16_noise, close, compare, margin, noise
from npu_adapter.acceptance.definition import check, probe
from npu_adapter.ops import rope


def plain_rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    index = torch.arange(width := x.shape[-1])
    partner = index ^ 1 if interleaved else (index + width // 2) % width
    return x * cos + x[..., partner] * (index - partner).sign() * sin


@check("npu_rotary_mul, by halves and interleaved", "rope")
def rotary() -> str:
    errors = []
    for interleaved, batch in (False, 1), (False, 2), (True, 1):
        half = noise(33, batch, 1, 32) * 3
        angles = half.repeat_interleave(2, -1) if interleaved else half.repeat(1, 1, 1, 2)
        cos, sin = angles.cos(), angles.sin()
        fused = partial(rope.rotate, cos=cos.to("npu"), sin=sin.to("npu"), interleaved=interleaved)
        reference = partial(plain_rotate, cos=cos, sin=sin, interleaved=interleaved)
        errors.append(compare(fused, reference, {"the input": noise(33, 2, 4, 64)}))
    return margin(*errors)


@probe("npu_rotary_mul takes cos and sin above 1, as YaRN scales them")
def scaled_angles() -> None:
    (x, on_host), angles = bf16_noise(32, 1, 2, 64), noise(32, 1, 1, 64)
    cos, sin = (1.5 * angles.cos()).bfloat16(), (1.5 * angles.sin()).bfloat16()
    got = torch_npu.npu_rotary_mul(x, cos.to("npu"), sin.to("npu"), "half")
    close("the result", got, plain_rotate(on_host, cos, sin), torch.bfloat16)
