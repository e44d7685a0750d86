"""Options that only NVIDIA's libraries serve fail late and obscurely, or are ignored in silence.
They are refused by name: when the arguments are checked, when a config is made, and once more when
it is used, since frameworks set options on a finished config.

Retire each refusal when its option is served.
"""

import functools
from typing import Any

from npu_adapter.patch import Patch, Target

_OPTIMIZER = "core.optimizer.optimizer_config:OptimizerConfig"


def _checking(path: str, *parameters: str, **releases: Any) -> Target:
    """Check the last of the leading `parameters`, ahead of Megatron's own checks."""
    position = len(parameters) - 1

    def wrap(original: Any) -> Any:
        from npu_adapter.refusals import refuse_unsupported

        @functools.wraps(original)
        def checked(*args: Any, **kwargs: Any) -> Any:
            refuse_unsupported(
                args[position] if len(args) > position else kwargs.get(parameters[-1])
            )
            return original(*args, **kwargs)

        return checked

    return Target(f"megatron.{path}", wrap, parameters=[*parameters, ...], shared=True, **releases)


PATCH = Patch(
    "unsupported",
    "Refuses FP8, CUDA graphs and other options that an NPU cannot serve, naming the flag.",
    [
        _checking("training.arguments:validate_args", "args"),
        _checking("core.transformer.transformer_config:TransformerConfig.__post_init__", "self"),
        _checking(f"{_OPTIMIZER}.__post_init__", "self", until="0.20"),
        _checking(f"{_OPTIMIZER}.validate", "self", since="0.21"),
        _checking("core.transformer.transformer_block:TransformerBlock.__init__", "self", "config"),
        _checking(
            "core.distributed.distributed_data_parallel:DistributedDataParallel.__init__",
            *("self", "config", "ddp_config"),
        ),
    ],
)
