"""Faults of the dynamic engine that Megatron has fixed since.

- A request that ends in its first step, as one may after an eviction, loses its log-probabilities
  or gets the prompt's (0.18), and one for no new token raises (0.17 and 0.18, Megatron's #5167).
- Stop words and chunks of a prompt leave log-probabilities of tokens that are not returned (#3777).
- The prompt's log-probability after each chunk is that of another token.
- An evicted request forgets its stop words.
- Requests that share a prefix and end together never free its blocks (0.17 and 0.18, #6047).

Retire it with Megatron 0.19.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around

_INFERENCE = "megatron.core.inference"
_CONTEXT = f"{_INFERENCE}.contexts.dynamic_context:DynamicInferenceContext"

PATCH = Patch(
    "generation_fixes",
    "Keeps log-probabilities with their tokens through evictions, chunks and stop words.",
    [
        Target(
            f"{_INFERENCE}.engines.dynamic_engine:DynamicInferenceEngine.post_process_requests",
            around(f"{__name__}.logic:post_process_requests"),
            parameters=["self", "request_ids", "finished_request_ids", ...],
            since="0.16",
            until="0.19",
        ),
        Target(
            f"{_INFERENCE}.inference_request:DynamicInferenceRequestRecord.checkpoint",
            around(f"{__name__}.logic:keep_stop_words"),
            since="0.16",
            until="0.19",
        ),
        Target(
            f"{_CONTEXT}.add_request",
            around(f"{__name__}.logic:note_next_prompt_token"),
            parameters=["self", "req", ...],
            since="0.16",
            until="0.19",
        ),
        *(
            Target(
                f"{_CONTEXT}.{method}",
                around(f"{__name__}.logic:score_next_prompt_token"),
                parameters=["self", "logits", "new_tokens", ...],
                since=since,
                until=until,
            )
            for method, since, until in [
                ("calculate_log_probs", "0.16", "0.18"),
                ("calculate_log_probs_tensors", "0.19", "0.19"),
            ]
        ),
        Target(
            f"{_INFERENCE}.contexts.kv_block_allocator:KVBlockAllocator.release_memory_blocks",
            around(f"{__name__}.logic:release_each_reference"),
            parameters=["self", "blocks"],
            since="0.17",
            until="0.18",
        ),
    ],
)
