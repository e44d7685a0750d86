"""From 0.17, Megatron saves asynchronously through nvidia-resiliency-ext, which drives CUDA itself.
Up to 0.19 Megatron's own writer is still there and makes the same files, so it is used instead.
Later releases have no other, and the job is refused as it starts rather than at its first save.

Retire it when nvidia-resiliency-ext runs on other accelerators.
"""

import functools
from typing import Any, NoReturn

from npu_adapter.errors import UnsupportedError
from npu_adapter.patch import Patch, Target

_STRATEGIES = "megatron.core.dist_checkpointing.strategies.torch:"


def _own_writer(original: Any) -> Any:
    @functools.wraps(original)
    def get_async_strategy(async_strategy: str = "nvrx", module: str | None = None) -> Any:
        return original("mcore" if async_strategy == "nvrx" else async_strategy, module)

    return get_async_strategy


def _refuse(original: Any) -> Any:
    @functools.wraps(original)
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            "From Megatron 0.20, an asynchronous save needs nvidia-resiliency-ext, which does not "
            "run on an NPU. Save synchronously (drop --async-save, or async_sharded_save=True), or "
            "use Megatron 0.19 or earlier."
        )

    return refuse


PATCH = Patch(
    "checkpoint_async",
    "Saves asynchronously with Megatron's own writer, or refuses where the release has none.",
    [
        Target(
            f"{_STRATEGIES}get_async_strategy",
            _own_writer,
            parameters=["async_strategy", "module"],
            since="0.17",
            until="0.19",
        ),
        Target(f"{_STRATEGIES}TorchDistSaveShardedStrategy.async_save", _refuse, since="0.20"),
        Target("megatron.training.async_utils:init_persistent_async_worker", _refuse, since="0.20"),
    ],
)
