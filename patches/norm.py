"""Without NVIDIA's libraries Megatron has only torch's norms, which it refuses together with
sequence parallelism, zero-centred gamma and its own default flags; and torch's RMSNorm has no
NPU kernel. Each of Megatron's three ways to build a norm gets ours, chosen by the config.

Retire it when Megatron lets a backend register its norms.
"""

import functools
import sys
from typing import Any

from npu_adapter.patch import Patch, Target

_PARAMETERS = ["cls", "config", "hidden_size", "eps", ...]


def _new(cls: type, config: Any, hidden_size: int, eps: float = 1e-5, *_: Any, **__: Any) -> Any:
    # The further arguments are hints for NVIDIA's kernels, which upstream's torch norm ignores too.
    from npu_adapter.layers.norm import build_norm

    return build_norm(config, hidden_size, eps)


def _torch_norm(original: Any) -> Any:
    return _new


def _te_norm(original: Any) -> Any:
    if sys.modules[original.__module__].HAVE_TE:
        return original

    def new(cls: type, config: Any, hidden_size: int, eps: float = 1e-5, *_: Any, **__: Any) -> Any:
        import torch

        from npu_adapter.layers.norm import build_norm

        # Like TransformerEngine's, it is born on the device and in the model's dtype.
        device = "cpu" if config.use_cpu_initialization else torch.device("npu")
        if getattr(config, "init_model_with_meta_device", False):
            device = "meta"
        return build_norm(config, hidden_size, eps, device=device, dtype=config.params_dtype)

    return new


def _apex_norm(original: type) -> type:
    # Megatron picks it whenever a package named apex imports, and Ascend's has no such kernel.
    return type(
        original.__name__, (original,), {"__new__": _new, "__module__": original.__module__}
    )


def _block(original: Any) -> Any:
    @functools.wraps(original)
    def init(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(config, "tp_2d", False):
            from npu_adapter.parallel.tp_2d.checks import refuse_without_patch

            refuse_without_patch()
        original(self, config, *args, **kwargs)

    return init


PATCH = Patch(
    "norm",
    "Builds LayerNorm, RMSNorm on npu_rms_norm, or their 2D forms, as the config asks.",
    [
        Target(
            "megatron.core.transformer.torch_norm:WrappedTorchNorm.__new__",
            _torch_norm,
            parameters=_PARAMETERS,
            until="0.20",
        ),
        Target(
            "megatron.core.ops.norm.torch_norm:WrappedTorchNorm.__new__",
            _torch_norm,
            parameters=_PARAMETERS,
            since="0.21",
        ),
        Target(
            "megatron.core.extensions.transformer_engine:TENorm.__new__",
            _te_norm,
            parameters=_PARAMETERS,
            since="0.13",
        ),
        Target("megatron.core.fusions.fused_layer_norm:FusedLayerNorm", _apex_norm, until="0.20"),
        Target("megatron.core.ops.norm.fused_layer_norm:FusedLayerNorm", _apex_norm, since="0.21"),
        Target(
            "megatron.core.transformer.transformer_block:TransformerBlock.__init__",
            _block,
            parameters=["self", "config", ...],
            shared=True,
        ),
    ],
)
