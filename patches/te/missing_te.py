"""Some of Megatron's paths that need no TransformerEngine still fail without it: the version
test raises, the MoE router reads a name that was never bound, selective recomputation takes its
own default for FP8, and 0.12's distributed optimizer asks it to quantise no weights at all. It
is also asked for logits in fp32, and its version decides whether a layer is told its device.

Retire each part with the last release that has the fault.
"""

from collections.abc import Callable
from typing import Any

from npu_adapter.mcore.te.installed import has_transformer_engine
from npu_adapter.patching import Original, Patch, Target, around, deferred

PATCH = Patch(
    "missing_te",
    "Fixes the paths of Megatron that fail only because TransformerEngine is absent.",
    [
        Target(
            "megatron.core.utils:is_te_min_version(version, check_equality)",
            around(f"{__name__}:is_te_min_version"),
            until="0.16",
        ),
        Target(
            "megatron.core.fp8_utils:quantize_param_shard(model_params, ...)",
            around(f"{__name__}:quantize_if_any"),
            until="0.12",
        ),
        Target(
            "megatron.core.transformer.moe.moe_utils:te_general_gemm",
            deferred(f"{__name__}:bound_or_none"),
            create=True,
            since="0.13",
            until="0.16",
        ),
        Target(
            "<recomputation>:CheckpointWithoutOutput.__init__(self, fp8, ...)",
            around(f"{__name__}:checkpoint_without_fp8"),
            since="0.13",
            until="0.19",
        ),
        Target(
            "megatron.core.extensions.transformer_engine:_get_extra_te_kwargs(config)",
            around(f"{__name__}:with_a_device"),
            since="0.16",
        ),
        Target(
            "megatron.core.tensor_parallel.layers:"
            "_linear_forward(input, weight, bias, output_dtype)",
            around(f"{__name__}:linear_in_output_dtype"),
            since="0.20",
        ),
    ],
)


def is_te_min_version(
    original: Callable[..., bool], version: str, check_equality: bool = True
) -> bool:
    return has_transformer_engine() and original(version, check_equality)


def with_a_device(original: Callable[[Any], dict[str, Any]], config: Any) -> dict[str, Any]:
    """Only a recent TransformerEngine is told the device. Others build their layers by it too."""
    from npu_adapter.mcore.te.initialization import placement

    return {"device": placement(config)["device"], **original(config)}


def checkpoint_without_fp8(
    original: Callable[..., None], self: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, *args, **kwargs)
    self.fp8 = self.fp8 and has_transformer_engine()


def quantize_if_any(
    original: Callable[..., None], model_params: Any, *args: Any, **kwargs: Any
) -> None:
    if len(model_params):
        original(model_params, *args, **kwargs)


def bound_or_none(value: Any) -> Any:
    return value


def linear_in_output_dtype(
    original: Original, input: Any, weight: Any, bias: Any, output_dtype: Any
) -> Any:
    """Widened operands give the product that a matmul with a wider result would."""
    if output_dtype not in (None, input.dtype) and not has_transformer_engine():
        input, weight = input.to(output_dtype), weight.to(output_dtype)
        bias = None if bias is None else bias.to(output_dtype)
    return original(input, weight, bias, output_dtype)
