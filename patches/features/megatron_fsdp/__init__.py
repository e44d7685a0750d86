"""Megatron-FSDP counts on TransformerEngine. Without it, gradient accumulation fusion, which is on
by default, is refused, or overwrites the gradients of earlier micro-batches. And torch's Adam keeps
no state for an empty shard, so a save hangs, or takes its step count from a rank that has none.
Nor can an fp32 model with SwiGLU be saved. Expert parallelism can give the experts' gradients the
wrong scale.

Its own faults: 0.16 doubles the gradient in a group of one rank. Gradients that are not sharded are
reduced twice or never unless ``no_sync`` and ``overlap_grad_reduce`` go together. ``no_shard`` does
not work up to 0.17 (Megatron's #3754), and later leaves other ranks' experts out of the gradient
norm. ``optim`` does not work up to 0.15. A frozen parameter raises on 0.16 and 0.17 (#3287), and
with ``optim`` on later releases too.

Retire it when Megatron-FSDP trains and resumes with Megatron's own linears and torch's Adam.
"""

from npu_adapter.mcore.options.conditions import WITHOUT_TE, before, given
from npu_adapter.mcore.options.declarations import SpeedOnly
from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

_FSDP = "megatron.core.distributed.fsdp."
_MODULE = f"{_FSDP}src.megatron_fsdp.megatron_fsdp:MegatronFSDP"
_OPTIMIZER = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer."


PATCH = Patch(
    "megatron_fsdp",
    "Makes Megatron-FSDP train with default flags, save on several ranks and resume exactly.",
    [
        Target(
            "<FullyShardedDataParallel>.__init__(self, config, ddp_config, module, ...)",
            around(f"{__name__}.logic:without_fusion"),
            shared=True,
        ),
        Target(
            f"{_FSDP}src.megatron_fsdp.param_and_grad_buffer:ParamAndGradBuffer.__init__"
            "(self, ddp_config, ...)",
            around(f"{__name__}.logic:scale_on_arrival"),
            since="0.16",
        ),
        Target(
            f"{_FSDP}src.megatron_fsdp.param_and_grad_buffer:ParamAndGradBuffer.__init__"
            "(self, ddp_config, ...)",
            around(f"{__name__}.logic:scale_all_on_arrival"),
            until="0.15",
        ),
        Target(
            f"{_FSDP}src.megatron_fsdp.param_and_grad_buffer:"
            "GradReducePipeline._bucket_group_gradient_reduce",
            around(f"{__name__}.logic:reduce_in_place"),
            parameters=["self", "bucket_group", ...],
            since="0.16",
            until="0.16",
        ),
        Target(
            f"{_MODULE}.synchronize_gradient_reduce(self)",
            around(f"{__name__}.logic:reduce_once"),
            since="0.16",
            until="0.19",
        ),
        Target(
            f"{_MODULE}.synchronize_gradient_reduce(self)",
            around(f"{__name__}.logic:reduce_at_least_once"),
            since="0.20",
        ),
        Target(
            f"{_FSDP}src.megatron_fsdp.param_and_grad_buffer:"
            "ParamAndGradBuffer.reduce_scatter_gradients",
            around(f"{__name__}.logic:reduce_trained_groups"),
            parameters=["self", ...],
            since="0.16",
        ),
        Target(
            f"{_MODULE}._register_fsdp_hooks(self, root_module)",
            around(f"{__name__}.logic:skip_frozen"),
            since="0.16",
            until="0.17",
        ),
        Target(
            f"{_OPTIMIZER}_init_optimizer_states_with_dummy_values(self)",
            around(f"{__name__}.logic:allocate_state"),
        ),
        Target(
            f"{_OPTIMIZER}sharded_param_state_fsdp_dtensor(self, is_loading)",
            around(f"{__name__}.logic:sharded_state"),
        ),
        Target(
            "megatron.training.checkpointing:preprocess_fsdp_dtensor_state_dict",
            around(f"{__name__}.logic:preprocess"),
            since="0.17",
        ),
    ],
    since="0.14",
    options=[
        SpeedOnly(
            "gradient_accumulation_fusion",
            "weight gradients are added to their buffer in a step of their own",
            only_if=given("use_megatron_fsdp") & WITHOUT_TE,
        ),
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
)
