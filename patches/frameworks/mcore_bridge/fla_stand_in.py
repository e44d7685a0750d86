"""What a framework gets for flash-linear-attention: the kernels of the gated delta net."""

from __future__ import annotations

from types import ModuleType

from npu_adapter.ops.ssm.convolution import causal_conv1d
from npu_adapter.ops.ssm.gated_delta_rule import chunk_gated_delta_rule, l2norm
from npu_adapter.translation.stand_ins import module


def fla() -> ModuleType:
    modules = module(
        "fla.modules",
        convolution=module("fla.modules.convolution", causal_conv1d=causal_conv1d),
        l2norm=module("fla.modules.l2norm", l2norm=l2norm),
    )
    rule = module("fla.ops.gated_delta_rule", chunk_gated_delta_rule=chunk_gated_delta_rule)
    return module("fla", modules=modules, ops=module("fla.ops", gated_delta_rule=rule))
