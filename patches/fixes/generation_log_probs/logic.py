"""The dynamic engine's log-probabilities."""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor

from npu_adapter.log import warn_on_rank_zero
from npu_adapter.patching import Original, bind, swapped


def post_process_requests(
    original: Original,
    self: Any,
    request_ids: Tensor,
    finished_request_ids: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Leave each request one log-probability for each token that it keeps."""
    request_ids, finished_request_ids = request_ids.cpu(), finished_request_ids.cpu()
    requests = {number: self.get_request(number) for number in request_ids.tolist()}
    finished = (requests[number] for number in finished_request_ids.tolist() if number in requests)
    # A request that ends in its first step has its prompt's log-probabilities cut like new ones.
    short = [r for r in finished if r.sampling_params.num_tokens_to_generate <= 1]
    with contextlib.ExitStack() as stack:
        for request in short:
            with_room = copy.copy(request.sampling_params)
            with_room.num_tokens_to_generate = 2
            stack.enter_context(swapped(request, sampling_params=with_room))
        result = original(self, request_ids, finished_request_ids, *args, **kwargs)
    for request in short:
        del request.generated_tokens[request.sampling_params.num_tokens_to_generate :]
        request.generated_length = len(request.generated_tokens)
    for request in requests.values():
        for scores in (request.generated_log_probs, request.generated_top_n_logprobs):
            if scores:
                del scores[len(request.generated_tokens) :]
    return result


def note_next_prompt_token(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    _, request, length, *_ = bind(original, (self, *args), kwargs).arguments.values()
    rest = request.remaining_prompt_tokens
    original(self, *args, **kwargs)
    if length is not None and length < len(rest):
        self._after_chunk = request.request_id, rest[length : length + 1]


def score_next_prompt_token(
    original: Original, self: Any, logits: Tensor, new_tokens: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """At the end of a chunk of a prompt, Megatron scores a sampled token that it then drops."""
    chunked, token = getattr(self, "_after_chunk", (None, new_tokens))
    last = self.total_request_count - 1
    if chunked == self.chunked_prefill_request_id and int(self.request_ids[last]) == chunked:
        new_tokens = torch.cat([new_tokens[:-1], token.to(new_tokens)])
    return original(self, logits, new_tokens, *args, **kwargs)


def bypass_prefix_cache(original: Original, self: Any, request: Any, **kwargs: Any) -> Any:
    """A cached prefix has no log-probabilities, and those of later tokens would take its place."""
    asked = request.sampling_params
    if request.enable_prefix_caching and asked.return_log_probs and not asked.skip_prompt_log_probs:
        warn_on_rank_zero(
            "requests for the prompt's log-probabilities bypass the prefix cache. "
            "To use it, set skip_prompt_log_probs."
        )
        request.enable_prefix_caching, request.precomputed_block_hashes = False, []
    return original(self, request, **kwargs)
