"""A stage without experts leaves no room in the log for the losses of multi-token prediction's
layers, and then waits for ever in a sum of another size.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, bind

PATCH = Patch(
    "moe_loss_logging",
    "Logs the routers' losses without a hang when a stage has no experts.",
    [
        Target(
            "megatron.core.transformer.moe.moe_utils:track_moe_metrics",
            around(f"{__name__}:track_moe_metrics"),
            since="0.13",
            until="0.16",
        )
    ],
    fix=Fix(["#3401"], None),
)


def track_moe_metrics(original: Original, *args: Any, **kwargs: Any) -> Any:
    import torch
    from megatron.core.transformer.moe import moe_utils

    given = bind(original, args, kwargs).arguments
    if given["force_initialize"] and given["mtp_num_layers"]:
        tracker = moe_utils.get_moe_layer_wise_logging_tracker()
        layers = given["num_layers"] + given["mtp_num_layers"]
        for name in given["track_names"] or ():
            if name not in tracker:
                moe_utils.save_to_aux_losses_tracker(name, torch.zeros((), device="npu"), 1, layers)
    return original(*args, **kwargs)
