"""The dynamic engine gives log-probabilities to the wrong tokens. A request that ends in its first
step, as one may after an eviction, loses its own or gets the prompt's, and one for no new token
raises. Stop words and chunks of a prompt leave those of tokens that are not returned. After each
chunk, and after a cached prefix, the prompt's are those of other tokens.
"""

from npu_adapter.patching import Fix, Patch, Target, around

_CONTEXT = "megatron.core.inference.contexts.dynamic_context:DynamicInferenceContext"

PATCH = Patch(
    "generation_log_probs",
    "Keeps log-probabilities with their tokens through evictions, chunks and stop words.",
    [
        Target(
            "<DynamicInferenceEngine>.post_process_requests"
            "(self, request_ids, finished_request_ids, ...)",
            around(f"{__name__}.logic:post_process_requests"),
            until="0.19",
        ),
        Target(
            "<DynamicInferenceEngine>._add_request(self, request, ...)",
            around(f"{__name__}.logic:bypass_prefix_cache"),
            since="0.17",
            until="0.20",
        ),
        Target(
            f"{_CONTEXT}.add_request(self, req, ...)",
            around(f"{__name__}.logic:note_next_prompt_token"),
            until="0.19",
            shared=True,
        ),
        Target(
            "<calculate_log_probs>(self, logits, new_tokens, ...)",
            around(f"{__name__}.logic:score_next_prompt_token"),
            until="0.19",
        ),
    ],
    since="0.16",
    fix=Fix(
        ["#3777", "#5167"],
        "Chunked prefill, stop words, evictions and cached prefixes give other tokens' "
        "log-probabilities.",
    ),
)
