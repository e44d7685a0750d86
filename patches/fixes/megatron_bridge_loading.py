"""When a Hugging Face checkpoint lacks a tensor, Megatron-Bridge logs a line and goes on, with
uninitialised memory in the parameter. The load raises instead, unless the model was initialised.

Retire it when Megatron-Bridge checks that a load has filled every parameter.
"""

import fnmatch
from typing import Any

from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around, bind

_BRIDGE = "megatron.bridge.models.conversion.model_bridge:MegatronModelBridge"

PATCH = Patch(
    "megatron_bridge_loading",
    "Stops a job whose parameters Megatron-Bridge has left unfilled.",
    [
        Target(
            f"{_BRIDGE}.load_weights_hf_to_megatron"
            "(self, hf_pretrained, megatron_model, allowed_mismatched_params)",
            around(f"{__name__}:load_every_parameter"),
        ),
    ],
    framework=Framework("megatron.bridge", "megatron-bridge", oldest="0.5", newest="0.5"),
    fix=Fix([], None),
)


def load_every_parameter(original: Original, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.utils import unwrap_model

    from npu_adapter.mcore.frameworks.unfilled import report, watched

    given = bind(original, args, kwargs).arguments
    models = given["megatron_model"]
    models = unwrap_model(models if isinstance(models, list) else [models])
    # The caller's own, such as a critic's head, and what LoRA and distillation add.
    new = ["*.adapter.*", "_teacher_model.*", "_loss_modules.*"]
    new += given["allowed_mismatched_params"] or ()
    expected = [
        (name, parameter)
        for model in models
        for name, parameter in model.named_parameters()
        if not any(fnmatch.fnmatch(name, pattern) for pattern in new)
    ]
    with watched(expected) as unfilled:
        loaded = original(*args, **kwargs)
    source = given["hf_pretrained"].model_name_or_path
    report(unfilled, source, are_initialized=models[0].config.perform_initialization)
    return loaded
