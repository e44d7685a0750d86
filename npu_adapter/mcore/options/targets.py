"""The places where Megatron parses and checks its options. Each is wrapped once for all patches."""

from npu_adapter.patching.patch import Hook
from npu_adapter.patching.wrap import around, while_on

_CONFIGS = "megatron.core.transformer.transformer_config"
_OPTIMIZER_CONFIG = "megatron.core.optimizer.optimizer_config:OptimizerConfig"

PARSER = Hook(
    "megatron.training.arguments:parse_args",
    around("npu_adapter.mcore.options.hooks:parse_args"),
    parameters=["extra_args_provider", ...],
    shared=True,
)
_FROM_ARGUMENTS = [
    Hook(
        f"megatron.training.{module}:core_transformer_config_from_args",
        around("npu_adapter.mcore.options.hooks:config_from_args"),
        parameters=["args", ...],
        since=since,
        until=until,
        shared=True,
    )
    for module, since, until in [("arguments", None, "0.17"), ("argument_utils", "0.18", None)]
]
_FROM_KEYWORDS = Hook(
    f"{_CONFIGS}:TransformerConfig",
    while_on("npu_adapter.mcore.options.config_flags:on_configs"),
    shared=True,
)
CONFIG_BUILDERS = [*_FROM_ARGUMENTS, _FROM_KEYWORDS]

CHECKERS = {
    "arguments": [
        Hook(
            "megatron.training.arguments:validate_args",
            around("npu_adapter.mcore.options.hooks:validate_args"),
            parameters=["args", ...],
            shared=True,
        )
    ],
    "config": [
        Hook(
            f"{_CONFIGS}:TransformerConfig.__post_init__",
            around("npu_adapter.mcore.options.hooks:validate_config"),
            parameters=["self"],
            shared=True,
        )
    ],
    "optimizer": [
        Hook(
            f"{_OPTIMIZER_CONFIG}.{method}",
            around("npu_adapter.mcore.options.hooks:validate_optimizer_config"),
            parameters=["self", ...],
            since=since,
            until=until,
            shared=True,
        )
        for method, since, until in [("__post_init__", None, "0.20"), ("validate", "0.21", None)]
    ],
}

# Frameworks set options on a finished config, so it is checked once more where it is used.
_BLOCK = Hook(
    "megatron.core.transformer.transformer_block:TransformerBlock.__init__",
    around("npu_adapter.mcore.options.hooks:build_block"),
    parameters=["self", "config", ...],
    shared=True,
)
_FSDP = "distributed.fsdp.mcore_fsdp_adapter:FullyShardedDataParallel"
_DDP = "distributed.distributed_data_parallel:DistributedDataParallel"
_LANGUAGE_MODEL = "models.common.language_module.language_module:LanguageModule"
_USERS = [
    Hook(
        f"megatron.core.{path}",
        around("npu_adapter.mcore.options.hooks:use_configs"),
        parameters=[*parameters, ...],
        since=since,
        until=until,
        shared=True,
    )
    for path, parameters, since, until in [
        ("models.gpt.gpt_layer_specs:get_gpt_decoder_block_spec", ["config"], None, None),
        ("models.gpt.gpt_layer_specs:get_gpt_decoder_layer_specs", ["config"], "0.16", None),
        (f"{_LANGUAGE_MODEL}.__init__", ["self", "config"], None, None),
        (f"{_DDP}.__init__", ["self", "config", "ddp_config"], None, None),
        (f"{_FSDP}.__init__", ["self", "config", "ddp_config"], "0.14", "0.19"),
        (_FSDP, ["config", "ddp_config"], "0.20", None),
        ("optimizer:get_megatron_optimizer", ["config"], None, None),
    ]
]
_DDP_CONFIG = Hook(
    "megatron.core.distributed.distributed_data_parallel_config:"
    "DistributedDataParallelConfig.__post_init__",
    around("npu_adapter.mcore.options.hooks:validate_ddp_config"),
    parameters=["self"],
    since="0.13",
    until="0.20",
    shared=True,
)
# A layer can be built alone, outside any block.
_MODULE = Hook(
    "megatron.core.transformer.module:MegatronModule.__init__",
    around("npu_adapter.mcore.options.hooks:build_module"),
    parameters=["self", "config", ...],
    shared=True,
)
CONFIG_CHECKS = [*CHECKERS["config"], *_FROM_ARGUMENTS, _BLOCK]
ALL_CHECKS = [
    *CONFIG_CHECKS,
    *CHECKERS["arguments"],
    *CHECKERS["optimizer"],
    _DDP_CONFIG,
    *_USERS,
]
ALL_USES = [*ALL_CHECKS, _MODULE]
