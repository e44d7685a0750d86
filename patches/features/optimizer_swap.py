"""Megatron's own offload steps on the host, which is slow. With MindSpeed's ``--swap-optimizer``
the master weights and the moments rest in pinned host memory, and each step passes them through
the NPU in slices.

Retire it when Megatron's offload can step on the device.
"""

from npu_adapter.mcore.options.declarations import CheckArguments, Flag
from npu_adapter.patching import Patch, Target, around

PATCH = Patch(
    "optimizer_swap",
    "Adds --swap-optimizer: the optimizer's state rests on the host, and steps on the NPU.",
    [
        Target(
            "megatron.core.optimizer:_get_megatron_optimizer_based_on_param_groups"
            "(config, model_chunks, param_groups, ...)",
            around("npu_adapter.mcore.optimizer.precision:build_swapped"),
            shared=True,
        ),
    ],
    needs=["optimizer_precision"],
    after=["optimizer_step"],
    options=[
        Flag(
            "--swap-optimizer",
            action="store_true",
            help="Keep master weights and moments in host memory, and step them on the NPU.",
        ),
        Flag(
            "--swap-optimizer-times",
            type=int,
            default=16,
            help="With --swap-optimizer, at most one in this many of the state is on the NPU.",
        ),
        CheckArguments("npu_adapter.mcore.optimizer.precision:check_arguments", first=True),
    ],
    feature=["npu_adapter.mcore.optimizer.sliced_adam:SlicedAdam.keep_on_host"],
)
