"""The dynamic engine's log-probabilities, stop words and shared blocks."""

from __future__ import annotations

import collections
import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_adapter.patching.in_call import bind, swapped

Original = Callable[..., Any]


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


def keep_stop_words(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """An evicted request goes on as a new one, which Megatron gives no stop words."""
    original(self, *args, **kwargs)
    self.requests[-1].stop_word_ids = self.requests[-2].stop_word_ids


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


def release_each_reference(original: Original, self: Any, blocks: Tensor) -> None:
    """Requests that share a block and end in one step release it only once, and it stays cached."""
    if not self.enable_prefix_caching:
        return original(self, blocks)
    held = collections.Counter(blocks.tolist())
    if len(held) < len(blocks):
        blocks = blocks.new_tensor(list(held))
        self.block_ref_counts[blocks] -= self.block_ref_counts.new_tensor([*held.values()]) - 1
    return original(self, blocks)
