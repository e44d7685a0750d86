"""Reference: the same job without offloading, and stock Megatron."""

import pytest
import torch

from tests.support import specs
from tests.support.activations import (
    GROUPED,
    TE,
    Trainer,
    change_nothing,
    outcome,
    peak_of_passes,
    resumes_exactly,
)
from tests.support.checkpoints import without
from tests.support.interleaved import Interleaved
from tests.support.kernels import needs_emulator
from tests.support.pretrain import LLAMA, pretrain
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import installed_version, release_of

pytestmark = pytest.mark.megatron(since="0.16")

ATTENTION = ["qkv_linear", "core_attn", "attn_proj"]
NORMS, EXPERTS = ["attn_norm", "mlp_norm"], ["expert_fc1", "moe_act"]
RECOMPUTED = {"recompute_activation_function": True, "recompute_norm": True}


def offloading(modules):
    return {
        "fine_grained_activation_offloading": True,
        "offload_modules": modules,
        "min_offloaded_tensor_size": 64,
    }


@pytest.mark.feature("Fine-grained activation offloading")
@pytest.mark.deterministic
def test_losses_and_gradients_are_the_same():
    local = specs.MODELS["llama"]
    cases = [
        (local, offloading(ATTENTION + NORMS)),
        # Its hook needs the weights themselves back from the saved tensors.
        (TE.but(ddp={"overlap_grad_reduce": True}), {**offloading(ATTENTION), **RECOMPUTED}),
        (GROUPED, offloading(ATTENTION + NORMS + EXPERTS)),
    ]
    (found,) = on_npu(change_nothing, cases)
    (stock,) = on_reference(outcome, local)
    assert found[0]["losses"] == pytest.approx(stock["losses"], rel=1e-5)
    torch.testing.assert_close(found[0]["gradients"], stock["gradients"], rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.deterministic
def test_also_across_ranks_and_with_latent_attention():
    jobs = [
        specs.configured(TE.but(tp=2), sequence_parallel=True),
        specs.configured(TE, context_parallel_size=2),
        specs.configured(TE.but(pp=2), num_layers=4),
        specs.configured(GROUPED, expert_model_parallel_size=2, **RECOMPUTED),
        specs.configured(specs.MODELS["mla"].but(spec="te"), moe_grouped_gemm=True),
    ]
    cases = [(job, offloading(ATTENTION + NORMS + EXPERTS)) for job in jobs]
    on_npu(change_nothing, cases, world=2)


@pytest.mark.megatron(since="0.19")
@pytest.mark.deterministic
def test_a_stage_of_one_layer_keeps_its_micro_batches_apart():
    job = specs.configured(TE.but(batch=2, steps=3), num_layers=1)
    on_npu(change_nothing, [(job, offloading(ATTENTION + NORMS))])


def recomputing(method):
    return {"recompute_granularity": "full", "recompute_method": method, "recompute_num_layers": 1}


class Evaluated(Trainer):
    def train_step(self):
        if self.job.pp == 1:
            with torch.no_grad():
                self.gpt(**self.model_inputs(self.micro_batches()[0]))
        return super().train_step()


class VirtualStages(Interleaved, Trainer):
    pass


@pytest.mark.deterministic
def test_a_pipeline_that_recomputes_keeps_its_micro_batches_apart():
    job = specs.configured(TE.but(pp=2, batch=4), **recomputing("uniform"))
    on_npu(change_nothing, [(job, offloading(ATTENTION + NORMS))], world=2)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.deterministic
def test_so_do_other_recomputations_virtual_stages_and_jobs_that_evaluate():
    everything = offloading(ATTENTION + NORMS + EXPERTS)
    # Later releases refuse, at the start, to offload from experts that are recomputed.
    parts = ["core_attn"] + ["moe"] * (release_of(installed_version()) < (0, 19))
    selective = {"recompute_granularity": "selective", "recompute_modules": parts}
    staged = specs.configured(GROUPED.but(pp=2, batch=4), num_layers=4)
    jobs = [specs.configured(staged, **how) for how in (recomputing("block"), selective)]
    on_npu(change_nothing, [(job, everything) for job in (*jobs, GROUPED)], Evaluated, world=2)
    staged = specs.configured(staged, num_layers=8, virtual_pipeline_model_parallel_size=2)
    jobs = [specs.configured(staged, **recomputing(method)) for method in ("uniform", "block")]
    on_npu(change_nothing, [(job, everything) for job in jobs], VirtualStages, world=2)


def savings(job, modules):
    """In tensors of the hidden size, and the bytes that Megatron says it moved."""
    from megatron.core.pipeline_parallel.fine_grained_activation_offload import (
        PipelineOffloadManager,
    )

    job = specs.configured(job.but(sequence=64, batch=1, vocabulary=2048), num_layers=3)
    peak_of_passes(job)  # Fills the caches of attention.
    saved = peak_of_passes(job) - peak_of_passes(specs.configured(job, **offloading(modules)))
    moved = getattr(PipelineOffloadManager.get_instance(), "_offload_summary_total_bytes", 0)
    return [size / (64 * 32 * job.dtype.itemsize) for size in (saved, moved)]


@needs_emulator
def test_it_frees_what_it_moves_and_moves_no_weight_or_mask():
    # The last layer keeps its own. Attention keeps its input, queries, keys, values and output.
    saved, moved = on_npu(savings, TE, ATTENTION)[0]
    assert saved >= 2 * 4 and moved < 1.5 * saved
    # Each token goes to two experts.
    saved, moved = on_npu(savings, GROUPED, ["expert_fc1"])[0]
    assert saved >= moved == 2 * 2
    # Of three layers, the first is recomputed and the last keeps its own.
    saved, moved = on_npu(savings, specs.configured(GROUPED, **recomputing("block")), EXPERTS[:1])[
        0
    ]
    assert saved >= moved == 2


@needs_emulator
def test_off_nothing_moves():
    found = on_npu(without, "activation_offload", savings, TE, ATTENTION)
    assert found == [[0, 0]] and "activations stay on the device" in found.output


@pytest.mark.deterministic
def test_it_resumes_exactly(tmp_path):
    job = specs.configured(TE.but(dropout=0.1), **offloading(ATTENTION))
    on_npu(resumes_exactly, job, tmp_path)


@pytest.mark.slow
@pytest.mark.deterministic
def test_mindspeeds_memory_flags_change_no_loss(tmp_path):
    flags = f"""{LLAMA} --bf16 --use-distributed-optimizer --transformer-impl local
        --eval-iters 1 --eval-interval 2 --min-offloaded-tensor-size 64"""
    saving = """--swap-attention --swap-optimizer --swap-optimizer-times 4 --reuse-fp32-param
        --recompute-activation-function --recompute-norm --recompute-norm-num-layers 1"""
    found = pretrain(tmp_path, f"{flags} {saving}")
    assert found == pretrain(tmp_path, flags) and "core_attn" in found.output
