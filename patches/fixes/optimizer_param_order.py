"""A group of the distributed optimizer holds its fp32 parameters first, but Megatron notes their
places in the buffers' order, and then saves and loads other parameters' state under their names.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"

PATCH = Patch(
    "optimizer_param_order",
    "Saves the right optimizer state for a model with fp32 and 16-bit parameters.",
    [
        Target(
            f"{_OPTIMIZER}._build_optimizer_group_ranges(cls, param_groups, gbuf_ranges)",
            around(f"{__name__}:number_fp32_first"),
            until="0.19",
        )
    ],
    fix=Fix([], "Checkpoints mix up the optimizer state of fp32 and 16-bit parameters."),
)


def number_fp32_first(original: Original, *args: Any, **kwargs: Any) -> Any:
    import torch

    places, groups = original(*args, **kwargs)
    for number, group in enumerate(groups):
        ordered = sorted(group["params"], key=lambda param: param.dtype != torch.float32)
        places.update({param: (number, place) for place, param in enumerate(ordered)})
    return places, groups
