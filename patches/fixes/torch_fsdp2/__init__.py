"""Megatron's --use-torch-fsdp2 does not run as released. From 0.16 to 0.18 its first step ends in a
TypeError, and with the TE spec it would shard our linears twice. On torch 2.13 it cannot save the
optimizer. Up to 0.18 it saves SwiGLU's gate and up matrices shuffled, which shows only when another
layout loads them. Here they are saved in order, and shuffled ones are recognised and read in order.
With --calculate-per-token-loss it never divides the gradients by the number of tokens. A resume
leaves torch's Adam without a step count, and one from torch_dcp passes the optimizer an argument
that it does not take.

Retire it when Megatron resumes FSDP2 with torch's optimizers, and 0.18 is no longer supported.
"""

from npu_adapter.patching import Fix, Patch, Target, around

PATCH = Patch(
    "torch_fsdp2",
    "Makes --use-torch-fsdp2 step, save SwiGLU's weights in order, and resume exactly.",
    [
        Target(
            "megatron.core.distributed.torch_fully_sharded_data_parallel:"
            "TorchFullyShardedDataParallel.__init__"
            "(self, config, ddp_config, module, sub_modules_to_wrap, ...)",
            around(f"{__name__}.fsdp2:shard_by_layer"),
            shared=True,
        ),
        Target(
            "megatron.core.distributed.data_parallel_base:_BaseDataParallel.finish_grad_sync(self)",
            around(f"{__name__}.fsdp2:finish_grad_sync"),
            since="0.16",
            until="0.18",
        ),
        Target(
            "megatron.core.distributed.torch_fully_sharded_data_parallel:"
            "TorchFullyShardedDataParallel.scale_gradients(self, scaling_factor)",
            around(f"{__name__}.fsdp2:scale_gradients"),
        ),
        Target(
            "megatron.core.transformer.mlp:MLP.sharded_state_dict(self, prefix, ...)",
            around(f"{__name__}.fsdp2:gated_mlp_state"),
            until="0.18",
            shared=True,
        ),
        Target(
            "torch.distributed.checkpoint.filesystem:"
            "FileSystemReader.set_up_storage_reader(self, metadata, ...)",
            around(f"{__name__}.fsdp2_swiglu:set_up_reader"),
        ),
        Target(
            "megatron.core.dist_checkpointing.optimizer:"
            "get_optim_param_to_id_map(optim_params_iter)",
            around(f"{__name__}.fsdp2:number_parameters"),
        ),
        Target(
            "megatron.core.optimizer.optimizer:ChainedOptimizer.state_dict(self)",
            around(f"{__name__}.fsdp2:chained_state_dict"),
            since="0.16",
            shared=True,
        ),
        Target(
            "megatron.core.optimizer.optimizer:"
            "Float16OptimizerWithFloat16Params._get_model_and_main_params_data_float16(self)",
            around(f"{__name__}.fsdp2:weights_and_masters"),
        ),
        Target(
            "megatron.training.checkpointing:load_checkpoint(ddp_model, optimizer, ...)",
            around(f"{__name__}.fsdp2:load_checkpoint"),
            since="0.16",
            shared=True,
        ),
    ],
    feature=[f"{__name__}.fsdp2:shard_by_layer"],
    fix=Fix(
        ["#5714"],
        "--use-torch-fsdp2 does not divide a per-token loss, and up to 0.18 saves SwiGLU shuffled.",
    ),
)
