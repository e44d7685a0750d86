"""Megatron sorts tokens by expert with a chain of index operations, and its fused form needs
TransformerEngine. The NPU's kernels serve with ``moe_permute_fusion`` on or off; what they cannot
serve takes Megatron's unfused route.

Retire it when Megatron lets a backend supply the permutation.
"""

import functools
import inspect
from typing import Any

from npu_adapter.patch import Patch, Target

_MODULE = "megatron.core.transformer.moe.moe_utils"


def _unfused(original: Any, serve: Any = None) -> Any:
    """Let `serve` answer a call if it can, and otherwise call upstream's plain route."""
    signature = inspect.signature(original)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments["fused"] = False
        result = serve(bound.arguments) if serve else None
        return original(*bound.args, **bound.kwargs) if result is None else result

    return call


def _permute(call: dict[str, Any]) -> Any:
    from npu_adapter.ops.permute import permute

    if call.get("return_batch_invariant_inverse_map"):
        return None
    result = permute(call["tokens"], call["routing_map"], call["probs"], call["drop_and_pad"])
    # From 0.17 there are two more results, for FP8's padding.
    if result and "tokens_per_expert" in call:
        return *result, None, call["tokens_per_expert"]
    return result


def _unpermute(call: dict[str, Any]) -> Any:
    from npu_adapter.ops.permute import token_of_row, unpermute

    index = call["sorted_indices"]
    if index.dim() == 1:  # Upstream's permutation made this one.
        return None
    if call["probs"] is None:
        return unpermute(call["permuted_tokens"], index)
    call["sorted_indices"] = token_of_row(index)
    return None


def _accept_the_flag(original: Any) -> Any:
    @functools.wraps(original)
    def __post_init__(self: Any) -> None:
        wanted, self.moe_permute_fusion = self.moe_permute_fusion, False
        try:
            original(self)
        finally:
            self.moe_permute_fusion = wanted

    return __post_init__


PATCH = Patch(
    "token_permute",
    "Sorts tokens by expert and back on npu_moe_token_permute and npu_moe_token_unpermute.",
    [
        Target(
            f"{_MODULE}:permute",
            functools.partial(_unfused, serve=_permute),
            parameters=["tokens", "routing_map", "probs", "num_out_tokens", "fused", ...],
        ),
        Target(
            f"{_MODULE}:unpermute",
            functools.partial(_unfused, serve=_unpermute),
            parameters=["permuted_tokens", "sorted_indices", "restore_shape", "probs", ...],
        ),
        Target(
            f"{_MODULE}:sort_chunks_by_idxs",
            _unfused,
            parameters=["input", "split_sizes", "sorted_idxs", "probs", "fused", ...],
        ),
        Target(
            "megatron.core.transformer.transformer_config:TransformerConfig.__post_init__",
            _accept_the_flag,
            parameters=["self"],
            shared=True,
        ),
    ],
)
