"""To make room for a request, LRU eviction can take the cached prefix that this request has just
matched. One block then holds two parts of its sequence. Eviction can also take the start of a
prefix and leave its end, on which the next match raises.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_CONTEXT = "megatron.core.inference.contexts.dynamic_context:DynamicInferenceContext"
_holding = around(f"{__name__}:holding_the_prefix")

PATCH = Patch(
    "prefix_cache_eviction",
    "Evicts no matched prefix.",
    [
        Target(f"{_CONTEXT}.check_availability(self, req)", _holding),
        Target(f"{_CONTEXT}.add_request(self, req, ...)", _holding, shared=True),
        Target(
            f"{_CONTEXT}._find_kv_match_count(self, req, start_block, end_block)",
            around(f"{__name__}:match_up_to_a_gap"),
        ),
    ],
    since="0.17",
    until="0.18",
    after=["generation_log_probs"],
    fix=Fix(["#5822"], "With LRU eviction, a request can overwrite its prefix."),
)


def holding_the_prefix(original: Original, self: Any, req: Any, *args: Any, **kwargs: Any) -> Any:
    """A block with a reference is not evicted, nor counted as room."""
    if not self.enable_prefix_caching or self.prefix_caching_eviction_policy.name != "LRU":
        return original(self, req, *args, **kwargs)
    matched, *_ = self._compute_prefix_match(req, req.remaining_prompt_length)
    references = self.kv_block_allocator.block_ref_counts
    references[matched] += 1
    try:
        return original(self, req, *args, **kwargs)
    finally:
        references[matched] -= 1


def match_up_to_a_gap(
    original: Original, self: Any, req: Any, start_block: int, end_block: int
) -> Any:
    if self.enable_prefix_caching and req.precomputed_block_hashes:
        cached = self.kv_block_allocator.kv_hash_to_block_id
        hashes = enumerate(req.precomputed_block_hashes[start_block:end_block], start_block)
        end_block = next((block for block, key in hashes if key not in cached), end_block)
    return original(self, req, start_block, end_block)
