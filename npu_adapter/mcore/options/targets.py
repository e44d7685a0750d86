"""The places where Megatron parses and checks its options. Each is wrapped once for all patches."""

from npu_adapter.patching.patch import Hook
from npu_adapter.patching.wrap import around, while_on

_CONFIGS = "megatron.core.transformer.transformer_config"

PARSER = Hook(
    "megatron.training.arguments:parse_args(extra_args_provider, ...)",
    around("npu_adapter.mcore.options.hooks:parse_args"),
)
_FROM_ARGUMENTS = Hook(
    "<core_transformer_config_from_args>(args, ...)",
    around("npu_adapter.mcore.options.hooks:config_from_args"),
)
_FROM_KEYWORDS = Hook(
    f"{_CONFIGS}:TransformerConfig", while_on("npu_adapter.mcore.options.config_flags:on_configs")
)
CONFIG_BUILDERS = [_FROM_ARGUMENTS, _FROM_KEYWORDS]

CHECKERS = {
    "arguments": [
        Hook(
            "megatron.training.arguments:validate_args(args, ...)",
            around("npu_adapter.mcore.options.hooks:validate_args"),
        )
    ],
    "config": [
        Hook(
            f"{_CONFIGS}:TransformerConfig.__post_init__(self)",
            around("npu_adapter.mcore.options.hooks:validate_config"),
        )
    ],
    "optimizer": [
        Hook(
            "<validate_optimizer_config>(self, ...)",
            around("npu_adapter.mcore.options.hooks:validate_optimizer_config"),
        )
    ],
}

# Frameworks set options on a finished config, so it is checked once more where it is used.
_BLOCK = Hook(
    "megatron.core.transformer.transformer_block:TransformerBlock.__init__(self, config, ...)",
    around("npu_adapter.mcore.options.hooks:build_block"),
)
_SPECS = "megatron.core.models.gpt.gpt_layer_specs"
_DDP = "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel"
_LANGUAGE_MODEL = "megatron.core.models.common.language_module.language_module:LanguageModule"
_FSDP_FACTORY = "megatron.core.distributed.fsdp.mcore_fsdp_adapter:FullyShardedDataParallel"
_use = around("npu_adapter.mcore.options.hooks:use_configs")
_USERS = [
    Hook(f"{_SPECS}:get_gpt_decoder_block_spec(config, ...)", _use),
    Hook(f"{_SPECS}:get_gpt_decoder_layer_specs(config, ...)", _use, since="0.16"),
    Hook(f"{_LANGUAGE_MODEL}.__init__(self, config, ...)", _use),
    Hook(f"{_DDP}.__init__(self, config, ddp_config, ...)", _use),
    Hook("<FullyShardedDataParallel>.__init__(self, config, ddp_config, ...)", _use, until="0.19"),
    Hook(f"{_FSDP_FACTORY}(config, ddp_config, ...)", _use, since="0.20"),
    Hook("megatron.core.optimizer:get_megatron_optimizer(config, ...)", _use),
]
_DDP_CONFIG = Hook(
    "megatron.core.distributed.distributed_data_parallel_config:"
    "DistributedDataParallelConfig.__post_init__(self)",
    around("npu_adapter.mcore.options.hooks:validate_ddp_config"),
    since="0.13",
    until="0.20",
)
# A layer can be built alone, outside any block.
_MODULE = Hook(
    "megatron.core.transformer.module:MegatronModule.__init__(self, config, ...)",
    around("npu_adapter.mcore.options.hooks:build_module"),
)
CONFIG_CHECKS = [*CHECKERS["config"], _FROM_ARGUMENTS, _BLOCK]
ALL_CHECKS = [
    *CONFIG_CHECKS,
    *CHECKERS["arguments"],
    *CHECKERS["optimizer"],
    _DDP_CONFIG,
    *_USERS,
]
ALL_USES = [*ALL_CHECKS, _MODULE]
