"""Without NVIDIA's libraries Megatron has only torch's norms, which it refuses together with
sequence parallelism, zero-centred gamma and its own default flags; and torch's RMSNorm has no
NPU kernel. Each of Megatron's three ways to build a norm gets ours, chosen by the config.

Retire it when Megatron lets a backend register its norms.
"""

from npu_adapter.mcore.options.declarations import SpeedOnly
from npu_adapter.patching import Patch, Target, around, deferred, instead

PATCH = Patch(
    "norm",
    "Builds LayerNorm, RMSNorm on npu_rms_norm, or their 2D forms, as the config asks.",
    [
        Target(
            "<WrappedTorchNorm>.__new__(cls, config, hidden_size, eps, ...)",
            instead("npu_adapter.mcore.te.norm_classes:new_torch_norm"),
        ),
        Target(
            "megatron.core.extensions.transformer_engine:"
            "TENorm.__new__(cls, config, hidden_size, eps, ...)",
            around("npu_adapter.mcore.te.norm_classes:new_te_norm"),
            since="0.13",
        ),
        Target("<FusedLayerNorm>", deferred("npu_adapter.mcore.te.norm_classes:apex_norm_class")),
    ],
    operators=["npu_rms_norm", "npu_rms_norm_backward"],
    silences=["Apex is not installed. Falling back to Torch Norm"],
    when_off=[SpeedOnly("persist_layer_norm", "the ordinary norm runs")],
)
