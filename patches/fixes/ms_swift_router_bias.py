"""ms-swift casts a model to 16 bits after it is loaded. The router widens its bias again, but the
differences between experts can be smaller than what the cast rounds away.
"""

from typing import Any

from npu_adapter.mcore.frameworks.mindspeed_stand_in import decline_beside_mindspeed
from npu_adapter.patching import Fix, Framework, Original, Patch, Target, around

_UTILS = "swift.megatron.utils.megatron_lm_utils"

PATCH = Patch(
    "ms_swift_router_bias",
    "Keeps the routers' biases in fp32.",
    [
        Target(
            f"{_UTILS}:wrap_model(args, models, ...)",
            around(f"{__name__}:wrap_keeping_router_biases"),
        )
    ],
    framework=Framework("swift.megatron", "ms-swift", oldest="4.6", newest="4.6"),
    decline=decline_beside_mindspeed,
    fix=Fix([], "The routers' biases are rounded to 16 bits, which chooses other experts."),
)


def wrap_keeping_router_biases(
    original: Original, args: Any, models: Any, *more: Any, **kwargs: Any
) -> Any:
    kept = [
        (module, name, buffer.clone())
        for model in models
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name.startswith("expert_bias")
    ]
    wrapped = original(args, models, *more, **kwargs)
    for module, name, values in kept:
        setattr(module, name, values.to(getattr(module, name).device))
    return wrapped
