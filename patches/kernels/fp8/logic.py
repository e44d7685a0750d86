"""Megatron's entries into TransformerEngine's FP8."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from npu_adapter.errors import UnsupportedError
from npu_adapter.log import warn_once
from npu_adapter.mcore.fp8.kept_weights import kept
from npu_adapter.mcore.fp8.scope import Recipe, entered, now
from npu_adapter.mcore.options.fp8 import is_a5
from npu_adapter.mcore.options.refusals import refuse_unsupported
from npu_adapter.patching import Original
from npu_adapter.patching.in_call import bind


def context(original: Original, config: Any, layer_no: int = -1, is_init: bool = False) -> Any:
    if is_init or not config.fp8 or not is_a5():
        return original(config, layer_no, is_init)
    from megatron.core.fp8_utils import is_first_last_bf16_layer

    if config.fp8 not in ("e4m3", "hybrid"):
        raise UnsupportedError(f"fp8 is {config.fp8!r}. Choose 'e4m3' or 'hybrid'.")
    if is_first_last_bf16_layer(config, layer_no):
        return contextlib.nullcontext()
    return _in_use(Recipe.of(config))


@contextlib.contextmanager
def _in_use(recipe: Recipe) -> Iterator[None]:
    with entered(recipe):
        yield
    if not now.has_run:
        warn_once(
            "This job asks for FP8, but its first layer has no linear of the TransformerEngine "
            "spec. Megatron's own linears have no FP8, and run in their parameters' precision."
        )


def disabled_context(original: Original, config: Any, is_init: bool = False) -> Any:
    return original(config, is_init) if is_init or not config.fp8 else entered(None)


def checkpoint(
    original: Any,
    forward_func: Callable[..., Any],
    distribute_saved_activations: bool,
    get_rng_state_tracker: Any,
    tp_group: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Megatron's own recomputation, which takes only tensors, and only by position."""
    from megatron.core import tensor_parallel

    given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    saved = [key for key, value in given.items() if isinstance(value, Tensor)]
    others = {key: value for key, value in given.items() if key not in saved}
    count = len(args)

    def function(*tensors: Tensor) -> Any:
        values = {**others, **dict(zip(saved, tensors, strict=True))}
        return forward_func(*[values.pop(place) for place in range(count)], **values)

    # Contexts that are entered inside learn from this one that a backward pass is to come.
    with entered(now.recipe):
        tensors = [given[key] for key in saved]
        return tensor_parallel.checkpoint(function, distribute_saved_activations, *tensors)


def keeping_weights(original: Original, *args: Any, **kwargs: Any) -> Any:
    """No optimizer steps inside a schedule, so its micro-batches share their quantized weights."""
    with kept.in_schedule():
        return original(*args, **kwargs)


def megatron_fsdp(original: Original, *args: Any, **kwargs: Any) -> Any:
    return _unless_refused("use_megatron_fsdp", original, args, kwargs)


def torch_fsdp2(original: Original, *args: Any, **kwargs: Any) -> Any:
    return _unless_refused("use_torch_fsdp2", original, args, kwargs)


def _unless_refused(flag: str, wrap: Original, args: Any, kwargs: Any) -> Any:
    """A script that wraps its model by itself has no such flag in its config."""
    if fp8 := bind(wrap, args, kwargs).arguments["config"].fp8:
        refuse_unsupported(SimpleNamespace(fp8=fp8, **{flag: True}))
    return wrap(*args, **kwargs)


def has_version(original: Original, version: str, *args: Any, **kwargs: Any) -> bool:
    """The config asks for these only before it allows experts and recomputation in FP8."""
    return version in ("1.7.0.dev0", "1.11.0", "2.6.0dev0") or original(version, *args, **kwargs)
