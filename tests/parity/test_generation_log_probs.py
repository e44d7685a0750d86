"""Reference: stock Megatron's forward pass over the whole text, without a cache."""

import dataclasses

import pytest
import torch

from tests.support import generation
from tests.support.generation import Case, Digits
from tests.support.rank import device
from tests.support.ranks import on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.16")


PLAIN = Case(lengths=(9, 5), new_tokens=4)
CHUNKS = Case(lengths=(3, 100), context={"enable_chunked_prefill": True, "max_tokens": 64})


def merged(entry):
    return entry.merge() if hasattr(entry, "merge") else entry


def answers(case, **sampling):
    from megatron.core.inference.sampling_params import SamplingParams

    engine = generation.start_engine(case)
    settings = {"num_tokens_to_generate": case.new_tokens, **sampling}
    prompts = [Digits().detokenize(prompt) for prompt in case.prompts]
    done = engine.generate(prompts, SamplingParams(top_k=1, return_log_probs=True, **settings))
    return sorted(map(merged, done), key=lambda request: request.request_id)


def scored(case, **sampling):
    """For each request, its prompt, its new tokens, the first scored token, and the scores."""
    found = []
    for prompt, request in zip(case.prompts, answers(case, **sampling), strict=True):
        first, scores = len(prompt), list(request.generated_log_probs or ())
        if not sampling.get("skip_prompt_log_probs"):
            first, scores = 1, [*request.prompt_log_probs, *scores]
        found.append((prompt, list(request.generated_tokens), first, scores))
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
    }


@torch.no_grad()
def without_a_cache(requests):
    model, wanted = generation.build(Case(generation.gpt(spec="local"))), []
    for prompt, tokens, first, _ in requests:
        ids = torch.tensor([prompt + tokens], device=device())
        logits = model(ids, torch.arange(ids.shape[1], device=device())[None], None)
        scores = logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        wanted.append(scores[first - 1 :].tolist())
    return wanted


@pytest.mark.feature("Log-probabilities with chunks and stop words")
def test_each_token_has_its_own_log_probability():
    (cases,) = on_npu(score_every_case)
    named = [(name, request) for name, requests in cases.items() for request in requests]
    (stock,) = on_reference(without_a_cache, [request for _, request in named])
    for (name, (*_, scores)), wanted in zip(named, stock, strict=True):
        assert scores == pytest.approx(wanted, abs=1e-4), name
    counts = {name: len(requests[0][1]) for name, requests in cases.items()}
    assert [counts[name] for name in ("one token", "no token", "chunks")] == [1, 0, 4]
    assert counts["a stop word"] <= 3
