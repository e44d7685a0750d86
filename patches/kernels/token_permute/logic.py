"""Megatron's permutations of tokens: on the kernels if they can, and otherwise unfused."""

from __future__ import annotations

from typing import Any

from npu_adapter.ops import token_permute
from npu_adapter.patching import Original, bind

#: A dispatcher leaves ``routing_map.sum(1)``, on the host, under this attribute of the map.
EXPERTS_PER_TOKEN = "_experts_per_token"


def permute(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    given = call.arguments
    given["fused"] = False
    operands = given["tokens"], given["routing_map"], given["probs"]
    experts_per_token = vars(given["routing_map"]).pop(EXPERTS_PER_TOKEN, None)
    result: token_permute.Permuted | None
    if given.get("return_batch_invariant_inverse_map"):
        result = None
    elif given["drop_and_pad"] and given["num_out_tokens"] is not None:
        capacity = given["num_out_tokens"] // given["routing_map"].shape[1]
        result = token_permute.permute_padded(*operands, capacity)
    else:
        result = token_permute.permute(*operands, experts_per_token)
    if result is None:
        return original(*call.args, **call.kwargs)
    # From 0.17 there are two more results, for FP8's padding.
    return (*result, None, given["tokens_per_expert"]) if "tokens_per_expert" in given else result


def unpermute(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    given = call.arguments
    given["fused"] = False
    rows, index = given["permuted_tokens"], given["sorted_indices"]
    if index.dim() > 1:  # Otherwise it is in upstream's form.
        if given["probs"] is None:
            return token_permute.unpermute(rows, index)
        given["sorted_indices"] = token_permute.token_of_row(index, len(rows))
    return original(*call.args, **call.kwargs)


def sort_chunks_by_idxs(original: Original, *args: Any, **kwargs: Any) -> Any:
    call = bind(original, args, kwargs)
    given = call.arguments
    given["fused"] = False
    # Rows from a single rank are in order already.
    order = given["sorted_idxs"]
    if order.is_cpu and order.tolist() == list(range(len(given["split_sizes"]))):
        return given["input"], given["probs"]
    return original(*call.args, **call.kwargs)


def apply_router_token_dropping(original: Original, *args: Any, **kwargs: Any) -> Any:
    """By position, upstream takes the top-k of integers, which only the AI CPU can do."""
    call = bind(original, args, kwargs)
    given = call.arguments
    if given["drop_policy"] != "position":
        return original(*args, **kwargs)
    probs = given["routing_probs"]
    given.update(routing_probs=given["routing_map"].float(), drop_policy="probs")
    _, kept = original(*call.args, **call.kwargs)
    return probs * kept, kept
