"""``pretrain_gpt.py`` turns on Llama 3's scaling of RoPE without handing over its factor, so the
model always has 8. Llama 3.2 needs 32.

Retire it with Megatron 0.19.
"""

from typing import Any

from npu_adapter.mcore.compat import training_flags
from npu_adapter.patching import Fix, Original, Patch, Target, around

PATCH = Patch(
    "rope_scaling_factor",
    "Gives --rope-scaling-factor to the model.",
    [
        # Its caller is a script of the checkout, or a user's copy of one.
        Target(
            "megatron.core.models.gpt.gpt_model:GPTModel.__init__(self, config, ...)",
            around(f"{__name__}:init_model"),
            until="0.19",
            shared=True,
        ),
        Target(
            "megatron.training.argument_utils:gpt_config_from_args(args, ...)",
            around(f"{__name__}:model_config"),
            since="0.19",
            until="0.19",
        ),
    ],
    feature=[f"{__name__}:factor_of"],
    fix=Fix(["#6305", "#6306"], "--rope-scaling-factor is ignored, and the model gets 8."),
)


def init_model(original: Original, *args: Any, **kwargs: Any) -> None:
    flags = training_flags()
    lacks_factor = kwargs.get("rope_scaling") and "rope_scaling_factor" not in kwargs
    if lacks_factor and hasattr(flags, "rope_scaling_factor"):
        kwargs["rope_scaling_factor"] = factor_of(flags)
    original(*args, **kwargs)


def model_config(original: Original, args: Any, *others: Any, **kwargs: Any) -> Any:
    config = original(args, *others, **kwargs)
    if config.rope_scaling:
        config.rope_scaling_factor = factor_of(args)
    return config


def factor_of(flags: Any) -> float:
    # Checkpoints hold the flags, and an export must know which model was trained.
    flags.rope_scaling_factor_applied = True
    return flags.rope_scaling_factor
