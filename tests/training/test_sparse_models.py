"""Whole models with sparse attention: the differential test's draws, and DeepSeek-V3.2's sizes."""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch

from benchmarks.guard import MOST_BYTES
from tests.support import differential, published_models, sparse_attention
from tests.support.kernels import needs_emulator
from tests.support.random_batches import PACKS
from tests.support.rank import megatron_release, on_npu_side
from tests.support.ranks import on_npu
from tests.support.real_sizes import Run, step
from tests.support.releases import installed_version, release_of
from tests.training.test_differential import SPLIT_SEQUENCES, Dice, draw

pytestmark = pytest.mark.megatron(since="0.16")

IS_ABSORBED = release_of(installed_version()) >= (0, 19)
SPARSE_LOSS = {"dsa_indexer_use_sparse_loss": True}


def indexer(heads, size, top):
    return {
        "experimental_attention_variant": "dsa",
        "dsa_indexer_n_heads": heads,
        "dsa_indexer_head_dim": size,
        "dsa_indexer_topk": top,
        "dsa_indexer_loss_coeff": 1.0,
        "apply_rope_fusion": False,
    }


class Trainer(differential.CaseTrainer):
    def layer_spec(self):
        from megatron.core.transformer.experimental_attention_variant import dsa

        sparse_attention.skip_the_rotation()
        sparse_attention.keep_the_weights_in_fp32(self.config)
        dsa.DSAIndexerLossLoggingHelper.tracker.clear()
        if not on_npu_side() and megatron_release() < (0, 19):
            # Stock's schedules forget to, which the patch dsa_indexer_loss mends.
            micro_batches = differential.BATCH // self.case.micro_batch
            dsa.DSAIndexerLossAutoScaler.set_loss_scale(torch.tensor(1 / micro_batches))
            # On 0.16 its log raises for multi-token prediction.
            dsa.DSAIndexerLossLoggingHelper.save_loss_to_tracker = lambda **_: None
        return sparse_attention.layer_spec(self.config)

    def results(self):
        if not on_npu_side() or self.config.kv_lora_rank != 512:
            return super().results()
        from npu_adapter import emulator

        emulator.reset_usage()
        results, launches = super().results(), emulator.usage().launches
        assert launches["npu_lightning_indexer"] and launches["npu_sparse_flash_attention_grad"]
        return results


def run_all(cases, folder):
    if on_npu_side() and megatron_release() < (0, 19):
        import npu_adapter

        npu_adapter.undo("dsa_indexer_rope")
    with mock.patch.object(differential, "CaseTrainer", Trainer):
        differential.run_all(cases, folder)


def made_sparse(case):
    """Sparse attention takes no mask, window or bias, and up to 0.18 only whole samples."""
    dice, layout = Dice(case.seed), case.layout
    batches = case.batches if IS_ABSORBED and case.batches in ("packed", "padded") else "none"
    both = case.both | indexer(16, 8, 5 if case.dtype == torch.float32 else 64)
    both |= {"q_lora_rank": 16, "qk_layernorm": False, "add_bias_linear": False}
    both |= dice.switches(*SPARSE_LOSS)
    ours = {name: value for name, value in case.ours.items() if name != "apply_rope_fusion"}
    if batches in PACKS:  # The reference pads each document, and that loss would count the padding.
        both["dsa_indexer_loss_coeff"] = 0.0
        # The indexer then gets no gradient to wait for, and from 0.21 is frozen.
        ddp = {name: value for name, value in case.ddp.items() if name != "overlap_grad_reduce"}
        case = dataclasses.replace(case, frozen=None, load=None, ddp=ddp)
    if not IS_ABSORBED:
        both["calculate_per_token_loss"] = False
        layout = "dp" if layout in SPLIT_SEQUENCES else layout
    elif layout in SPLIT_SEQUENCES:
        ours["cp_comm_type"] = "allgather"
    elif layout == "tp":
        layout = "sp"
    changes = {"both": both, "ours": ours, "layout": layout, "batches": batches}
    return dataclasses.replace(case, spec="te", window=None, **changes)


def assert_like_stock(make, count):
    latent = (case for case in map(draw, itertools.count()) if case.model == "mla")
    cases = list(map(make, itertools.islice(latent, count)))
    with mock.patch.object(differential, "run_all", run_all):
        found = differential.faults(cases)
    reports = ["\n".join([str(c), *each]) for c, each in zip(cases, found, strict=True) if each]
    if reports:
        pytest.fail("\n\n".join(reports), pytrace=False)


@pytest.mark.slow
@pytest.mark.parametrize("count", [4, pytest.param(24, marks=pytest.mark.long)])
def test_losses_gradients_and_updates_match_stock(count):
    assert_like_stock(made_sparse, count)


def within_the_kernels_limits(case):
    case = made_sparse(dataclasses.replace(case, dtype=torch.bfloat16))
    sizes = {"num_attention_heads": 32, "num_query_groups": 32, "kv_lora_rank": 512}
    sizes |= {"qk_pos_emb_head_dim": 64, "dsa_indexer_head_dim": 128, "dsa_indexer_topk": 1024}
    return dataclasses.replace(case, both=case.both | sizes)


@needs_emulator
@pytest.mark.slow
@pytest.mark.long
@pytest.mark.megatron(since="0.19")
def test_so_do_those_of_the_kernels():
    assert_like_stock(within_the_kernels_limits, 6)


DEEPSEEK = published_models.Model(
    129280,
    published_models.sizes(7168, 18432, 128, 128)
    | published_models.latent(1536)
    | indexer(64, 128, 2048),
)
GATHERED = {"context_parallel_size": 4, "cp_comm_type": "allgather"}
RECOMPUTED = {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}
ABSORBED, LONG = pytest.mark.megatron(since="0.19"), pytest.mark.long
STEPS = [
    pytest.param(Run(8, 4096, "A3"), {}, id="tp8-4k"),
    pytest.param(Run(1, 131072, "A2", False), {}, id="128k", marks=LONG),
    pytest.param(Run(2, 32768, "A5"), SPARSE_LOSS, id="packed", marks=ABSORBED),
    pytest.param(
        Run(2, 32768, "A3"), GATHERED | RECOMPUTED, id="packed-cp", marks=[ABSORBED, LONG]
    ),
    pytest.param(Run(2, 131072, "A2"), GATHERED | SPARSE_LOSS, id="cp", marks=[ABSORBED, LONG]),
    pytest.param(Run(2, 131072, "A2"), GATHERED, id="cp-dense-loss", marks=[ABSORBED, LONG]),
]


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize(("run", "changes"), STEPS)
def test_a_step_at_full_size_stays_on_the_kernels_and_within_their_limits(run, changes):
    (found,) = on_npu(step, DEEPSEEK, run, changes, init=False, deterministic=False)
    unabsorbed = {"npu_sparse_flash_attention"} if not IS_ABSORBED else set()
    assert {name for name, _ in found.fallbacks} == unabsorbed, found.fallbacks
    loss = "sparse" if "dsa_indexer_use_sparse_loss" in changes else "dense"
    assert found.launches[f"npu_{loss}_lightning_indexer_grad_kl_loss"]
    assert bool(found.launches["npu_sparse_flash_attention_grad"]) == IS_ABSORBED
    # Megatron itself works out the positions of packs and of context parallelism with these.
    positions = {"searchsorted", "sort", "cumsum"} if changes else set()
    assert set(found.ai_cpu) <= positions, dict(found.ai_cpu)
    assert found.guard.bytes <= MOST_BYTES and found.guard.seconds <= found.guard.other_seconds / 4
