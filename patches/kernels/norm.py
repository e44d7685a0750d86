"""Without NVIDIA's libraries Megatron has only torch's norms, which it refuses together with
sequence parallelism, zero-centred gamma and its own default flags; and torch's RMSNorm has no
NPU kernel. Each of Megatron's three ways to build a norm gets ours, chosen by the config.

Retire it when Megatron lets a backend register its norms.
"""

from npu_adapter.mcore.options.declarations import Refusal
from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around, deferred, instead

_PARAMETERS = ["cls", "config", "hidden_size", "eps", ...]

_torch_norm = instead("npu_adapter.mcore.te.norm_classes:new_torch_norm")
_apex_norm = deferred("npu_adapter.mcore.te.norm_classes:apex_norm_class")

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
            around("npu_adapter.mcore.te.norm_classes:new_te_norm"),
            parameters=_PARAMETERS,
            since="0.13",
        ),
        Target("megatron.core.fusions.fused_layer_norm:FusedLayerNorm", _apex_norm, until="0.20"),
        Target("megatron.core.ops.norm.fused_layer_norm:FusedLayerNorm", _apex_norm, since="0.21"),
    ],
    options=[
        # The 2D norms alone would make a model whose shapes do not fit.
        Refusal(
            "tp_2d",
            "it asks for a whole 2D model, but the tp_2d patch is disabled; enable that with "
            "NPU_ADAPTER_ENABLE=tp_2d",
        )
    ],
    operators=["npu_rms_norm", "npu_rms_norm_backward"],
    silences=["Apex is not installed. Falling back to Torch Norm"],
)
