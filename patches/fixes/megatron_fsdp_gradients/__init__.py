"""Megatron-FSDP scales gradients wrongly in a group of one rank, as the experts have when they are
spread over all ranks, and with an average in the collective. Gradients that are not sharded are
reduced twice or never unless ``no_sync`` and ``overlap_grad_reduce`` go together. ``no_shard`` does
not work up to 0.17, and later leaves other ranks' experts out of the gradient norm. ``optim`` does
not work up to 0.15.

Retire it when Megatron-FSDP's gradients equal those of one rank.
"""

from npu_adapter.mcore.options.conditions import before, given
from npu_adapter.mcore.options.declarations import SpeedOnly
from npu_adapter.patching import Fix, Patch, Target, around

_FSDP = "megatron.core.distributed.fsdp.src.megatron_fsdp"
_BUFFERS = f"{_FSDP}.param_and_grad_buffer"
_INIT = f"{_BUFFERS}:ParamAndGradBuffer.__init__(self, ddp_config, ...)"
_SYNCHRONIZE = f"{_FSDP}.megatron_fsdp:MegatronFSDP.synchronize_gradient_reduce(self)"

PATCH = Patch(
    "megatron_fsdp_gradients",
    "Gives Megatron-FSDP the gradients of one rank.",
    [
        Target(_INIT, around(f"{__name__}.logic:scale_all_on_arrival"), since="0.14", until="0.15"),
        Target(_INIT, around(f"{__name__}.logic:scale_on_arrival"), since="0.16"),
        Target(
            f"{_BUFFERS}:GradReducePipeline._bucket_group_gradient_reduce(self, bucket_group, ...)",
            around(f"{__name__}.logic:reduce_in_place"),
            since="0.16",
            until="0.16",
        ),
        Target(_SYNCHRONIZE, around(f"{__name__}.logic:reduce_once"), since="0.16", until="0.19"),
        Target(_SYNCHRONIZE, around(f"{__name__}.logic:reduce_at_least_once"), since="0.20"),
    ],
    options=[
        SpeedOnly(
            "data_parallel_sharding_strategy",
            "the optimizer's state is sharded, as with optim",
            values=["no_shard"],
            becomes="optim",
            only_if=given("use_megatron_fsdp"),
        ),
        SpeedOnly(
            "data_parallel_sharding_strategy",
            "gradients and weights are sharded too, as with optim_grads_params",
            values=["optim"],
            becomes="optim_grads_params",
            only_if=given("use_megatron_fsdp") & before("0.16"),
        ),
    ],
    fix=Fix(
        ["#3754", "f367e21070"],
        "Megatron-FSDP scales gradients wrongly in a group of one rank or with "
        "--ddp-average-in-collective, and can reduce unsharded ones twice or never.",
    ),
)
