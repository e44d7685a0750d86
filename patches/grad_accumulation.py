"""Gradient accumulation fusion, which Megatron's training turns on by default, calls a CUDA
extension from Apex, and its linears refuse to be built without it. They get a stand-in with the
extension's two functions, which add each weight gradient into ``main_grad`` on the NPU.

Retire it when Megatron accumulates without Apex.
"""

import functools
import sys
from types import SimpleNamespace
from typing import Any

from npu_adapter.patch import Patch, Target

_LAYERS = "megatron.core.tensor_parallel.layers"
_EXTENSION = "fused_weight_gradient_mlp_cuda"


def _stand_in(original: Any = None) -> Any:
    from npu_adapter.ops.weight_gradient import accumulate

    return SimpleNamespace(wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate)


def _importing_the_stand_in(original: Any) -> Any:
    @functools.wraps(original)
    def drain_embedding_wgrad_compute(*args: Any, **kwargs: Any) -> Any:
        # It imports the extension in its body. Outside this call nobody is to find one.
        installed = sys.modules.get(_EXTENSION)
        sys.modules[_EXTENSION] = _stand_in()
        try:
            return original(*args, **kwargs)
        finally:
            del sys.modules[_EXTENSION]
            if installed:
                sys.modules[_EXTENSION] = installed

    return drain_embedding_wgrad_compute


PATCH = Patch(
    "grad_accumulation",
    "Adds weight gradients straight into main_grad, for gradient_accumulation_fusion.",
    [
        Target(f"{_LAYERS}:{_EXTENSION}", _stand_in, create=True),
        Target(f"{_LAYERS}:_grad_accum_fusion_available", lambda _: True),
        Target("megatron.core.utils:drain_embedding_wgrad_compute", _importing_the_stand_in),
    ],
)
