"""Reference: stock Megatron's forward pass, without a cache."""

import dataclasses

import pytest

from tests.support import generation
from tests.support.generation import Case, ask, assert_as_without_cache, gpt, start_engine
from tests.support.ranks import on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.17", until="0.19")


@dataclasses.dataclass(frozen=True)
class Asked(Case):
    prompt: tuple = ()

    @property
    def prompts(self):
        return [list(self.prompt)]


def blocks(*firsts):
    return (*((first + 7 * i) % 60 for first in firsts for i in range(16)), 1, 2, 3)


# In a pool of six blocks. The third prompt matches the oldest, and needs one more than are free.
# The later ones come back to prefixes that have lost blocks.
PROMPTS = [blocks(0), blocks(1, 2, 3), blocks(0, 4, 5), blocks(1, 2, 3), blocks(0, 4, 5, 6)]
BLOCK_BYTES = 2 * 2 * 16 * 2 * 16 * 4


def cases(**settings):
    common = {"lengths": (1,), "new_tokens": 2, **settings}
    return {index: Asked(prompt=prompt, **common) for index, prompt in enumerate(PROMPTS)}


def ask_in_turn():
    from megatron.core.inference.config import PrefixCachingEvictionPolicy

    context = {
        "enable_prefix_caching": True,
        "prefix_caching_eviction_policy": PrefixCachingEvictionPolicy.LRU,
        "buffer_size_gb": 7.5 * BLOCK_BYTES / 2**30,
        "max_requests": 4,
    }
    asked = cases(context=context, sampling={"skip_prompt_log_probs": True})
    engine = start_engine(asked[0])
    allocator = engine.context.kv_block_allocator
    assert len(allocator.block_ref_counts) == 7  # One is a dummy.
    answers = {index: ask(engine, case) for index, case in asked.items()}
    assert not allocator.block_ref_counts.any()
    return answers


@pytest.mark.feature("Prefix caching in a full pool")
def test_a_full_pool_gives_the_answers_of_no_cache():
    (answers,), stock = on_npu(ask_in_turn), cases(job=gpt(spec="local"))
    (scores,) = on_reference(generation.score_all, stock, answers)
    for index, case in stock.items():
        assert_as_without_cache(case, answers[index], scores[index])
