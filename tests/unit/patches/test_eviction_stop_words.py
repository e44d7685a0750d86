"""An evicted request keeps its stop words."""

import pytest

from tests.support import generation
from tests.support.generation import Case
from tests.support.ranks import on_npu


def stop_words_around_an_eviction():
    from megatron.core.inference.sampling_params import SamplingParams

    case = Case(lengths=(2,), new_tokens=1)
    engine = generation.start_engine(case)
    generation.ask(engine, case)
    engine.add_request(7, [1, 2], SamplingParams(num_tokens_to_generate=4, stop_words=["63 63"]))
    record = engine.requests[7].record
    record.checkpoint()  # The engine's call for each request that it evicts.
    return tuple(request.stop_word_ids for request in record.requests)


@pytest.mark.megatron(since="0.16")
@pytest.mark.feature("Stop words after an eviction")
def test_stop_words_outlast_an_eviction():
    assert on_npu(stop_words_around_an_eviction) == [([[63, 63]], [[63, 63]])]
