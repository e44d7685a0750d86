"""Some of Megatron's paths that need no TransformerEngine still fail without it: the version
test raises, the MoE router reads a name that was never bound, selective recomputation takes its
own default for FP8, and 0.12's distributed optimizer asks it to quantise no weights at all.

Retire each part with the last release that has the fault.
"""

import functools
from typing import Any

from npu_adapter.patch import Patch, Target


def _no_version_is_too_old(original: Any) -> Any:
    @functools.wraps(original)
    def is_te_min_version(version: str, check_equality: bool = True) -> bool:
        return _has_te() and original(version, check_equality)

    return is_te_min_version


def _has_te() -> bool:
    from npu_adapter.translation.packages import is_usable

    return is_usable("transformer_engine")


def _no_fp8_without_te(original: Any) -> Any:
    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.fp8 = self.fp8 and _has_te()

    return __init__


def _only_if_any(original: Any) -> Any:
    @functools.wraps(original)
    def quantize_param_shard(model_params: Any, *args: Any, **kwargs: Any) -> None:
        if len(model_params):
            original(model_params, *args, **kwargs)

    return quantize_param_shard


PATCH = Patch(
    "missing_te",
    "Mends the paths of Megatron that fail only because TransformerEngine is absent.",
    [
        Target(
            "megatron.core.utils:is_te_min_version",
            _no_version_is_too_old,
            parameters=["version", "check_equality"],
            until="0.16",
        ),
        Target(
            "megatron.core.fp8_utils:quantize_param_shard",
            _only_if_any,
            parameters=["model_params", ...],
            until="0.12",
        ),
        Target(
            "megatron.core.transformer.moe.moe_utils:te_general_gemm",
            lambda bound: bound,
            create=True,
            since="0.13",
            until="0.16",
        ),
        Target(
            "megatron.core.tensor_parallel.random:CheckpointWithoutOutput.__init__",
            _no_fp8_without_te,
            parameters=["self", "fp8", ...],
            since="0.13",
            until="0.19",
        ),
    ],
)
