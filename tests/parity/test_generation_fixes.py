"""Reference: a forward pass over the whole text, without a cache."""

import dataclasses

import pytest
import torch

from tests.support import generation
from tests.support.generation import Case, Digits
from tests.support.rank import device
from tests.support.ranks import compared_with, on_npu

pytestmark = pytest.mark.megatron(since="0.16")

PLAIN = Case(lengths=(9, 5), new_tokens=4)
CHUNKS = Case(lengths=(3, 100), context={"enable_chunked_prefill": True, "max_tokens": 64})


def merged(entry):
    return entry.merge() if hasattr(entry, "merge") else entry


def stop_words_around_an_eviction():
    from megatron.core.inference.sampling_params import SamplingParams

    engine = generation.start_engine(PLAIN)
    engine.add_request(0, [1, 2], SamplingParams(num_tokens_to_generate=4, stop_words=["63 63"]))
    record = engine.requests[0].record
    record.checkpoint()  # The engine's call for each request that it evicts.
    return tuple(request.stop_word_ids for request in record.requests)


def answers(case, **sampling):
    from megatron.core.inference.sampling_params import SamplingParams

    engine = generation.start_engine(case)
    settings = {"num_tokens_to_generate": case.new_tokens, **sampling}
    prompts = [Digits().detokenize(prompt) for prompt in case.prompts]
    done = engine.generate(prompts, SamplingParams(top_k=1, return_log_probs=True, **settings))
    return sorted(map(merged, done), key=lambda request: request.request_id)


@torch.no_grad()
def scored(case, **sampling):
    """For each request, its count of new tokens, and the scores that it got and should get."""
    model, found = generation.build(case), []
    for prompt, request in zip(case.prompts, answers(case, **sampling), strict=True):
        ids = torch.tensor([prompt + list(request.generated_tokens)], device=device())
        positions = torch.arange(ids.shape[1], device=device())[None]
        logits = model(ids, positions, None, runtime_gather_output=True)
        wanted = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
        got = list(request.generated_log_probs or ())
        if sampling.get("skip_prompt_log_probs"):
            wanted = wanted[len(prompt) - 1 :]
        else:
            got = [*request.prompt_log_probs, *got]
        found.append((len(request.generated_tokens), got, wanted))
    return found


def score_every_case():
    tokens = answers(PLAIN)[0].generated_tokens
    stop = {"stop_words": [Digits().detokenize(tokens[1:3])]}
    return {
        "one token": scored(PLAIN, num_tokens_to_generate=1),
        "one token alone": scored(PLAIN, num_tokens_to_generate=1, skip_prompt_log_probs=True),
        "no token": scored(PLAIN, num_tokens_to_generate=0),
        "a stop word": scored(dataclasses.replace(PLAIN, new_tokens=8), **stop),
        "chunks": scored(CHUNKS),
        "chunks, new tokens alone": scored(CHUNKS, skip_prompt_log_probs=True),
    }, stop_words_around_an_eviction()


@pytest.mark.feature("Log-probabilities with chunks and stop words")
def test_each_token_has_its_own_log_probability_and_stop_words_outlast_an_eviction():
    compared_with("a forward pass without a cache")
    cases, stop_words = on_npu(score_every_case)[0]
    for name, requests in cases.items():
        for _, got, wanted in requests:
            assert got == pytest.approx(wanted, abs=1e-4), name
    assert [cases[name][0][0] for name in ("one token", "no token", "chunks")] == [1, 0, 4]
    assert cases["a stop word"][0][0] <= 3
    assert stop_words == ([[63, 63]], [[63, 63]])


def references_left():
    case = Case(lengths=(3, 3, 3), shared=40, context={"enable_prefix_caching": True})
    engine = generation.start_engine(case)
    generation.ask(engine, case, return_log_probs=False)
    return int(engine.context.kv_block_allocator.block_ref_counts.sum())


@pytest.mark.megatron(since="0.17", until="0.20")
def test_requests_that_end_together_free_their_prefix():
    assert on_npu(references_left) == [0]
