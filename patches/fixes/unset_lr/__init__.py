"""``OptimizerConfig.lr`` is None by default, for a scheduler to fill in. TransformerEngine's Adam
accepts that. torch's, to which Megatron falls back, raises a TypeError.

Retire it when Megatron's fallback accepts None.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

PATCH = Patch(
    "unset_lr",
    "Builds the optimizer before a scheduler has set its learning rate.",
    [
        Target(
            "megatron.core.optimizer:_get_megatron_optimizer_based_on_param_groups",
            around(f"{__name__}.logic:build"),
            parameters=["config", "model_chunks", "param_groups", ...],
            shared=True,
        )
    ],
    after=["optimizer_step", "optimizer_precision", "optimizer_swap"],
)
