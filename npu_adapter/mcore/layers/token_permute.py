"""Megatron's permutations of tokens: on the kernels if they can, and otherwise unfused."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from npu_adapter.ops import token_permute
from npu_adapter.patching.in_call import bind

Original = Callable[..., Any]


def permute(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = _unfused(original, args, kwargs)
    given = call.arguments
    result = None
    if not given.get("return_batch_invariant_inverse_map"):
        result = token_permute.permute(
            given["tokens"], given["routing_map"], given["probs"], given["drop_and_pad"]
        )
    if result is None:
        return original(*call.args, **call.kwargs)
    # From 0.17 there are two more results, for FP8's padding.
    return (*result, None, given["tokens_per_expert"]) if "tokens_per_expert" in given else result


def unpermute(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = _unfused(original, args, kwargs)
    given = call.arguments
    index = given["sorted_indices"]
    if index.dim() > 1:  # Otherwise upstream's permutation made it.
        if given["probs"] is None:
            return token_permute.unpermute(given["permuted_tokens"], index)
        given["sorted_indices"] = token_permute.token_of_row(index)
    return original(*call.args, **call.kwargs)


def sort_chunks_by_idxs(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = _unfused(original, args, kwargs)
    return original(*call.args, **call.kwargs)


def _unfused(original: Original, args: Any, kwargs: Any) -> inspect.BoundArguments:
    call = bind(original, args, kwargs)
    call.arguments["fused"] = False
    return call
