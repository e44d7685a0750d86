"""A stage without experts leaves no room in the log for the losses of multi-token prediction's
layers, and then waits for ever in a sum of another size (0.13 to 0.16). The logged z-loss is that
of one rank's tokens, or on 0.18 of one part of each sequence.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, bind

PATCH = Patch(
    "moe_loss_logging",
    "Logs all ranks' z-loss, also where a stage has no experts.",
    [
        Target(
            "megatron.core.transformer.moe.moe_utils:track_moe_metrics",
            around(f"{__name__}:track_moe_metrics"),
            since="0.13",
            until="0.16",
        ),
        Target(
            "megatron.core.transformer.moe.moe_utils:save_to_aux_losses_tracker(name, loss, ...)",
            around(f"{__name__}:average_the_z_loss"),
            until="0.17",
        ),
        Target(
            "megatron.core.transformer.moe.moe_logging:MoEMetricsTracker.record(self, name, ...)",
            around(f"{__name__}:average_the_z_loss"),
            since="0.18",
            until="0.18",
        ),
    ],
    fix=Fix(["#3401", "#3199"], "The logged z-loss misses other ranks' tokens."),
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


def average_the_z_loss(original: Original, *args: Any, **kwargs: Any) -> Any:
    from megatron.core import parallel_state

    call = bind(original, args, kwargs)
    if call.arguments["name"] == "z_loss" and parallel_state.is_initialized():
        group = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        call.arguments["avg_group"] = group
    return original(*call.args, **call.kwargs)
