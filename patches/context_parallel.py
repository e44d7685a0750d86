"""Megatron leaves context parallelism to TransformerEngine: its own attention refuses it, and so
does the code that cuts packed batches. This supplies Ulysses and ring attention, and that cutter.

Retire it when Megatron's core attention can span ranks by itself.
"""

import functools
from typing import Any

from npu_adapter.flags import Flag, flag_targets
from npu_adapter.parallel.context import choice
from npu_adapter.patch import Patch, Target, deferred

_PACKAGE = "npu_adapter.parallel.context"
_ALGORITHM = Flag(
    "--context-parallel-algo",
    help="MindSpeed's name for --cp-comm-type: ulysses_cp_algo (a2a) or megatron_cp_algo (p2p).",
)


def _check_config(original: Any) -> Any:
    @functools.wraps(original)
    def __post_init__(self: Any) -> None:
        original(self)
        choice.check_config(self)

    return __post_init__


def _check_arguments(original: Any) -> Any:
    @functools.wraps(original)
    def validate_args(args: Any, *more: Any, **kwargs: Any) -> Any:
        choice.check_arguments(args)
        return original(args, *more, **kwargs)

    return validate_args


def _no_default_algorithm(original: Any) -> Any:
    @functools.wraps(original)
    def _add_distributed_args(parser: Any) -> Any:
        parser = original(parser)
        parser.set_defaults(cp_comm_type=[None])  # Upstream's ["p2p"] would look like a choice.
        return parser

    return _add_distributed_args


def _list_counted_from_one(original: Any) -> Any:
    # Upstream indexes a list of types by the layer's number, which starts at 1.
    @functools.wraps(original)
    def __init__(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        types = config.cp_comm_type
        if not isinstance(types, list):
            return original(self, config, *args, **kwargs)
        config.cp_comm_type = types[:1] + types
        try:
            original(self, config, *args, **kwargs)
        finally:
            config.cp_comm_type = types

    return __init__


def _partitioner(tex: Any) -> Any:
    from npu_adapter.parallel.context.partition import Partitioner

    return tex or Partitioner


PATCH = Patch(
    "context_parallel",
    "Serves context_parallel_size > 1 with Ulysses or ring attention, packed sequences included.",
    [
        Target(
            "megatron.core.transformer.dot_product_attention:DotProductAttention.__init__",
            deferred(f"{_PACKAGE}.core_attention:wrap_init"),
            shared=True,
        ),
        Target(
            "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
            _check_config,
            parameters=["self"],
            shared=True,
        ),
        Target(
            "megatron.core.transformer.transformer_layer:TransformerLayer.__init__",
            _list_counted_from_one,
            parameters=["self", "config", ...],
            until="0.16",
            shared=True,
        ),
        Target(
            "megatron.core.utils:get_thd_batch_on_this_cp_rank",
            deferred(f"{_PACKAGE}.partition:without_transformer_engine"),
            parameters=[
                *("batch", "cu_seqlens", "cu_seqlens_padded", "max_seqlen", "cp_size", "cp_rank")
            ],
            since="0.16",
            until="0.17",
        ),
        Target("megatron.core.utils:tex", _partitioner, since="0.18"),
        Target("megatron.core.datasets.data_schedule:tex", _partitioner, since="0.20"),
        Target(
            "megatron.training.arguments:_add_distributed_args",
            _no_default_algorithm,
            parameters=["parser"],
        ),
        Target(
            "megatron.training.arguments:validate_args",
            _check_arguments,
            parameters=["args", ...],
            shared=True,
        ),
        *flag_targets(_ALGORITHM, then=choice.check_config),
    ],
)
