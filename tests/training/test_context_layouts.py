"""Context parallelism beside the other layouts, with dropout, and across a resume."""

import pytest
import torch

from tests.support import pretrain, specs
from tests.support.context_parallel import (
    PACKED,
    PADDED,
    PLAIN,
    ContextTrainer,
    assert_matches_one_rank,
    train_each,
)
from tests.support.ranks import on_npu, on_reference

TP2, PP2 = PLAIN.but(tp=2), PLAIN.but(pp=2)
SEQUENCE_PARALLEL = {"sequence_parallel": True}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform"}
RECOMPUTE |= {"recompute_num_layers": 1}

JOBS = {
    "ulysses 4, two KV heads": PLAIN.split(4, "a2a"),
    "ring 4": PLAIN.split(4, "p2p"),
    "tp2 x ulysses 2, sequence parallel": TP2.split(2, "a2a", **SEQUENCE_PARALLEL),
    "tp2 x ring 2, sequence parallel, te": TP2.but(spec="te").split(2, "p2p", **SEQUENCE_PARALLEL),
}
FURTHER_JOBS = {
    "ulysses 2 inside ring 2": PLAIN.split(
        4, "a2a+p2p", hierarchical_context_parallel_sizes=[2, 2]
    ),
    "tp2 x ulysses 2, te": TP2.but(spec="te").split(2, "a2a"),
    "pp2 x ring 2": PP2.split(2, "p2p"),
    "dp2 x ulysses 2": PLAIN.but(micro_batch=1, distributed_optimizer=True).split(2),
    "ulysses 4, window": PLAIN.but(window=5).split(4, "a2a"),
    "ring 4, window": PLAIN.but(window=5).split(4, "p2p"),
    "ulysses 4, padded": PADDED.split(4, "a2a"),
    "ring 4, packed, gpt2": PACKED.but(llama=False).split(4, "p2p"),
    "tp2 x ring 2, padded": PADDED.but(tp=2).split(2, "p2p", **SEQUENCE_PARALLEL),
    "ulysses 4, masked documents": PLAIN.but(documents=(11, 21)).split(4, "a2a"),
    "ring 4, masked documents": PLAIN.but(documents=(11, 21)).split(4, "p2p"),
}


@pytest.fixture(scope="module")
def runs():
    return on_npu(train_each, JOBS, world=4)


@pytest.fixture(scope="module")
def further_runs():
    return on_npu(train_each, FURTHER_JOBS, world=4)


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_four_ranks_match_one(name, runs):
    for rank in runs:
        assert_matches_one_rank(rank[name], JOBS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", FURTHER_JOBS)
def test_further_layouts_match_one_rank(name, further_runs):
    for rank in further_runs:
        assert_matches_one_rank(rank[name], FURTHER_JOBS[name])


class SpecTrainer(ContextTrainer, specs.Trainer):
    pass


def save_first_weights_and_train(job, folder):
    trainer = SpecTrainer(job)
    trainer.save_weights(folder)
    return trainer.run(job.steps)


def train_from(job, folder):
    return SpecTrainer(job, folder).run(job.steps)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "spec"), [("a2a", "local"), ("p2p", "te")])
def test_latent_attention_and_parallel_experts_match_one_rank(tmp_path, algorithm, spec):
    job = PLAIN.but(config=specs.MODELS["mla"].config)
    (stock,) = on_reference(save_first_weights_and_train, job, str(tmp_path))
    job = job.but(spec=spec).split(2, algorithm, expert_model_parallel_size=2)
    for run in on_npu(train_from, job, str(tmp_path), world=2):
        torch.testing.assert_close(run, stock, rtol=0, atol=1e-4)


# One layer of each algorithm. With the window, the ring's ranks make unequal numbers of calls.
DROPOUT = PLAIN.but(dropout=0.2, window=5, steps=2).split(2, ["p2p", "a2a"])


def train_and_save(folder):
    trainer = ContextTrainer(DROPOUT)
    trainer.run(2)
    trainer.save(folder)
    return trainer.run(2)


def resume(folder):
    trainer = ContextTrainer(DROPOUT)
    trainer.load(folder)
    return trainer.run(2)


@pytest.mark.deterministic
def test_resume_with_dropout_is_exact(tmp_path):
    assert on_npu(train_and_save, tmp_path, world=2) == on_npu(resume, tmp_path, world=2)


@pytest.mark.slow
@pytest.mark.deterministic
def test_recomputation_draws_the_same_dropout_and_bf16_trains():
    both = DROPOUT.config["cp_comm_type"]
    jobs = {
        "kept": DROPOUT,
        "full": DROPOUT.split(2, both, **RECOMPUTE),
        "selective": DROPOUT.split(2, both, recompute_granularity="selective"),
        "bf16": PLAIN.but(dtype=torch.bfloat16).split(2, both),
    }
    for rank in on_npu(train_each, jobs, world=2):
        assert rank["kept"] == rank["full"] == rank["selective"]
        assert_matches_one_rank(rank["bf16"], PLAIN, tolerance=0.05)


@pytest.mark.slow
def test_pretrain_with_default_flags_and_mindspeeds_name_for_the_ring(tmp_path):
    flags = f"{pretrain.LLAMA} --global-batch-size 2"
    (stock,) = pretrain.pretrain(tmp_path, f"{pretrain.PLAIN} {flags}", side=on_reference)
    flags += " --context-parallel-size 2 --context-parallel-algo megatron_cp_algo"
    for run in pretrain.pretrain(tmp_path, flags, world=2):
        assert run["losses"] == pytest.approx(stock["losses"], abs=1e-4)
        assert run["grad_norms"] == pytest.approx(stock["grad_norms"], abs=1e-4)
