"""``OptimizerConfig.lr`` is None by default, for a scheduler to fill in. TransformerEngine's Adam
accepts that. torch's, to which Megatron falls back, raises a TypeError.

Retire it when Megatron's fallback accepts None.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, bind, swapped

PATCH = Patch(
    "unset_lr",
    "Builds the optimizer before a scheduler has set its learning rate.",
    [
        Target(
            "megatron.core.optimizer:_get_megatron_optimizer_based_on_param_groups"
            "(config, model_chunks, param_groups, ...)",
            around(f"{__name__}:build"),
            shared=True,
        )
    ],
    after=["optimizer_step", "optimizer_precision", "optimizer_swap"],
    fix=Fix([], None),
)


def build(original: Original, *args: Any, **kwargs: Any) -> Any:
    config = bind(original, args, kwargs).arguments["config"]
    if config.lr is not None:
        return original(*args, **kwargs)
    with swapped(config, lr=0.0):
        built = original(*args, **kwargs)
    inner = built[0] if isinstance(built, tuple) else built.optimizer
    for group in inner.param_groups if inner else ():
        # A step before anyone has set it then fails, where 0 would be silent.
        group["lr"] = group["lr"] or None
    return built
