"""Reference: stock Megatron's RNG tracker, and the run without recomputation."""

import pytest
import torch

from tests.support.errors import error_of
from tests.support.gpt import Job, Trainer, start_megatron
from tests.support.rank import device
from tests.support.ranks import RankFailure, on_npu, on_reference

RECOMPUTE = {
    "none": {},
    "full": {
        "recompute_granularity": "full",
        "recompute_method": "uniform",
        "recompute_num_layers": 1,
    },
    "selective": {"recompute_granularity": "selective"},
}


def draw():
    return torch.rand(8, device=device()).cpu()


def tracker_behaviour():
    """Generators differ between devices, so the sides are compared by what equals what."""
    from megatron.core.tensor_parallel import get_cuda_rng_tracker, random

    start_megatron(tp=2)
    state = random._get_cuda_rng_state()
    first, second = draw(), draw()
    random._set_cuda_rng_state(state)
    replayed = draw()
    with get_cuda_rng_tracker().fork():
        forked = draw()
    after_fork = draw()
    with get_cuda_rng_tracker().fork():
        forked_again = draw()
    return [first, second, replayed, forked, after_fork, forked_again]


def equalities(ranks):
    draws = [tensor for rank in ranks for tensor in rank]
    return [[torch.equal(a, b) for b in draws] for a in draws]


def test_the_tracker_behaves_as_upstream():
    ours = on_npu(tracker_behaviour, world=2)
    assert equalities(ours) == equalities(on_reference(tracker_behaviour, world=2))
    assert torch.equal(ours[0][0], ours[1][0])
    assert not torch.equal(ours[0][3], ours[1][3])


def gradients(recompute):
    trainer = Trainer(Job(tp=2, dropout=0.3, config={"sequence_parallel": True, **recompute}))
    trainer.forward_backward()
    return {name: p.main_grad for name, p in trainer.gpt.named_parameters()}


@pytest.mark.deterministic
def test_recomputation_with_dropout_gives_the_same_gradients():
    plain, *recomputed = (on_npu(gradients, config, world=2) for config in RECOMPUTE.values())
    for other in recomputed:
        torch.testing.assert_close(list(other), list(plain), rtol=0, atol=0)


def set_before_initialisation():
    from megatron.core.tensor_parallel import random

    state = torch.tensor([77, 8]).view(torch.uint8)
    random._set_cuda_rng_state(state, 1)
    was_initialised = torch.npu.is_initialized()
    state.zero_()
    return was_initialised, random._get_cuda_rng_state(1).view(torch.int64).tolist()


def test_a_state_set_early_waits_for_the_device():
    assert on_npu(set_before_initialisation, init=False) == [(False, [77, 8])]


def set_on_current_device():
    from megatron.core.tensor_parallel import random

    torch.npu.manual_seed_all(5)
    random._set_cuda_rng_state(torch.tensor([77, 0]).view(torch.uint8), -1)
    return [generator.initial_seed() for generator in torch.npu.default_generators]


def test_minus_one_is_the_current_device():
    for rank, seeds in enumerate(on_npu(set_on_current_device, world=2)):
        assert seeds == [77 if index == rank else 5 for index in range(len(seeds))]


def graph_safe():
    from megatron.core.tensor_parallel import random

    shared = random._get_cuda_rng_state(graph_safe=True)
    copy = random._get_cuda_rng_state(graph_safe=True, clone=True)
    first = draw()
    moved = shared.get_offset() > copy.get_offset()
    random._set_cuda_rng_state(copy, graph_safe=True)
    replayed = draw()
    tracker = random.CudaRNGStatesTracker(use_cudagraphable_rng=True)
    tracker.add("name", 3)
    with tracker.fork("name"):
        forked = draw()
    torch.npu.manual_seed(3)
    return moved, torch.equal(first, replayed), torch.equal(forked, draw())


def test_graph_safe_states():
    assert on_npu(graph_safe) == [(True, True, True)]


def set_wrong_size():
    from megatron.core.tensor_parallel import random

    return error_of(random._set_cuda_rng_state, torch.zeros(816, dtype=torch.uint8))


def test_a_state_of_the_wrong_size_says_what_to_do():
    (error,) = on_npu(set_wrong_size, init=False)
    assert "816 bytes" in error
    assert "--no-load-rng" in error


def test_off_a_bad_state_is_accepted_and_fails_later():
    assert on_npu(set_wrong_size, init=False, disable=["rng_state"]) == [None]


def restores():
    from megatron.core.tensor_parallel import random

    state, first = torch.npu.get_rng_state(), draw()
    random._set_cuda_rng_state(state)
    assert torch.equal(draw(), first), "the state was not restored"


# Later releases cannot be imported untranslated: they need Triton.
@pytest.mark.megatron(until="0.17")
def test_it_works_without_translation_and_nothing_does_without_both():
    on_npu(restores, disable=["megatron_source"])
    with pytest.raises(RankFailure, match="was not restored"):
        on_npu(restores, disable=["megatron_source", "rng_state"])
