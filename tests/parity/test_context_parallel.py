"""Reference: stock Megatron on one rank."""

import sys

import pytest

from tests.support.context_parallel import (
    PACKED,
    PADDED,
    PLAIN,
    ContextTrainer,
    assert_matches_one_rank,
    cumulative,
    train_each,
)
from tests.support.errors import error_of
from tests.support.gpt import transformer_config
from tests.support.ranks import on_npu

JOBS = {
    "ulysses": PLAIN.split(2, "a2a"),
    "ring": PLAIN.split(2, "p2p"),
    "one of each, gpt2": PLAIN.but(llama=False).split(2, ["p2p", "a2a"]),
}
PACKED_JOBS = {"ulysses": PACKED.split(2, "a2a"), "ring, padded": PADDED.split(2, "p2p")}


@pytest.fixture(scope="module")
def runs():
    return on_npu(train_each, JOBS, world=2)


@pytest.fixture(scope="module")
def packed_runs():
    return on_npu(train_each, PACKED_JOBS, world=2)


@pytest.mark.parametrize("name", JOBS)
def test_matches_one_rank(name, runs):
    for rank in runs:
        assert_matches_one_rank(rank[name], JOBS[name])


@pytest.mark.megatron(since="0.16")
@pytest.mark.parametrize("name", PACKED_JOBS)
def test_batches_packed_and_cut_by_megatron_match_one_rank(name, packed_runs):
    for rank in packed_runs:
        assert_matches_one_rank(rank[name], PACKED_JOBS[name])


def without_the_patch():
    return error_of(train_each, {"": PLAIN.split(2)})


@pytest.mark.parametrize("name", ["context_parallel", "attention"])
def test_with_the_patch_off_it_is_refused(name):
    assert f"NPU_ADAPTER_DISABLE={name}" in on_npu(without_the_patch, disable=[name])[0]


def refusals():
    from megatron.core import parallel_state

    from npu_adapter.mcore.attention.partition import thd_get_partitioned_indices as partition

    def config(ranks, algorithm, tp=1, **more):
        return error_of(transformer_config, PLAIN.but(tp=tp).split(ranks, algorithm, **more))

    class WithoutGroups(ContextTrainer):
        def build_gpt(self):
            self.config.context_parallel_size = 4
            return super().build_gpt()

    errors = {
        "4 heads (4 heads over tensor parallel size 1) among 3": config(3, "a2a"),
        "2 heads (4 heads over tensor parallel size 2) among 4": config(4, ["p2p", "a2a"], tp=2),
        "'all_gather' is not available": config(2, "all_gather"),
        "the product 4, not None": config(4, "a2a+p2p"),
        "among 8": config(16, "a2a+p2p", hierarchical_context_parallel_sizes=[8, 2]),
        "sequence 1 has 6 tokens": error_of(partition, cumulative([4, 6]), 10, 2, 0),
        "12 tokens, but its cumulative lengths end at 8": error_of(
            partition, cumulative([8]), 12, 2, 0
        ),
        "=4, but the context-parallel group has 2": error_of(WithoutGroups, PLAIN.split(2)),
    }
    parallel_state.destroy_model_parallel()
    job = PLAIN.split(2, "a2a+p2p", hierarchical_context_parallel_sizes=[2, 1]).but(groups={})
    return errors | {"the groups have the sizes []": error_of(ContextTrainer, job)}


def test_what_cannot_work_is_refused_on_every_rank_with_the_numbers():
    for errors in on_npu(refusals, world=2):
        for words, error in errors.items():
            assert error.startswith("UnsupportedError") and words in error


@pytest.mark.megatron(since="0.17", until="0.18")
def test_a_hybrid_schedule_that_cannot_run_backward_is_refused():
    job = PLAIN.but(config={"hybrid_context_parallel": True})
    (error,) = on_npu(error_of, transformer_config, job, init=False)
    assert "--hybrid-context-parallel" in error and "0.19" in error


MODEL = """--num-layers 2 --hidden-size 48 --num-attention-heads 6 --seq-length 32 --lr 0.1
--max-position-embeddings 64 --micro-batch-size 1 --train-iters 1 --vocab-size 64
--tokenizer-type NullTokenizer --transformer-impl local --no-gradient-accumulation-fusion"""

CHOICES = {
    "--context-parallel-size 2": "a2a",
    "--context-parallel-size 4": "p2p",
    "--context-parallel-size 2 --tensor-model-parallel-size 2": "p2p",
    "--context-parallel-size 2 --cp-comm-type p2p": "p2p",
    "--context-parallel-size 2 --context-parallel-algo megatron_cp_algo": "p2p",
    "--context-parallel-size 2 --context-parallel-algo ulysses_cp_algo": "a2a",
}
BAD_FLAGS = {
    "--context-parallel-size 4 --context-parallel-algo ulysses_cp_algo": "6 heads",
    "--context-parallel-size 2 --context-parallel-algo adaptive_cp_algo": "megatron_cp_algo",
    "--context-parallel-size 2 --context-parallel-algo ulysses_cp_algo --cp-comm-type p2p": "one",
    "--context-parallel-size 4 --seq-length 36": "--seq-length 36 cannot be split",
}


def algorithm_for(flags):
    from megatron.training import arguments

    from npu_adapter.patches.features.context_parallel.choice import choose

    sys.argv = ["pretrain", *MODEL.split(), *flags.split()]
    args = arguments.parse_args()
    args.world_size = 4
    args = arguments.validate_args(args)
    module = sys.modules.get("megatron.training.argument_utils")
    owner = arguments if hasattr(arguments, "core_transformer_config_from_args") else module
    config = owner.core_transformer_config_from_args(args)
    return choose(config, config.cp_comm_type, config.context_parallel_size)


def read_flags():
    chosen = {flags: algorithm_for(flags) for flags in CHOICES}
    return chosen, {flags: error_of(algorithm_for, flags) for flags in BAD_FLAGS}


def test_flags_choose_the_algorithm():
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    chosen, errors = on_npu(read_flags, training=True, init=False, env=env)[0]
    assert chosen == CHOICES
    for flags, words in BAD_FLAGS.items():
        assert errors[flags].startswith("UnsupportedError") and words in errors[flags]
