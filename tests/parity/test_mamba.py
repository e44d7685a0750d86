"""Reference: stock Megatron's Mamba mixer, with the token-by-token recurrence as its kernel."""

import sys

import pytest
import torch

from tests.support import hybrids, recurrences
from tests.support.errors import error_of
from tests.support.gpt import Job
from tests.support.rank import megatron_release, on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

pytestmark = pytest.mark.megatron(since="0.13")

SIZES = {"mamba_state_dim": 8, "mamba_head_dim": 8, "mamba_num_groups": 2, "is_hybrid_model": True}
JOB = Job(sequence=72, batch=2, micro_batch=2, steps=3, config=SIZES)


def job_with(tp=1, **config):
    return JOB.but(tp=tp, config={**SIZES, **config})


def stock_kernel(zxbcdt, weight, bias, dt_bias, A, *, D, headdim, ngroups, **_):
    z, xbc, dt = zxbcdt.split([len(A) * headdim, len(weight), len(A)], -1)
    xbc = recurrences.convolution(xbc, weight, bias)[0]
    x, (B, C) = xbc[..., : z.shape[-1]], xbc[..., z.shape[-1] :].chunk(2, -1)
    x, z = (t.unflatten(-1, (-1, headdim)) for t in (x, z))
    B, C = (t.unflatten(-1, (ngroups, -1)) for t in (B, C))
    return recurrences.mamba_scan(x, dt, A, B, C, D, z, dt_bias)[0].flatten(2)


class StockNorm(torch.nn.Module):
    def __init__(self, size, eps, group_size, **_):
        super().__init__()
        self.weight, self.eps, self.group = torch.nn.Parameter(torch.ones(size)), eps, group_size

    def forward(self, x):
        groups = x.unflatten(-1, (-1, self.group))
        return torch.rms_norm(groups, [self.group], None, self.eps).flatten(-2) * self.weight


def stock_spec(spec, layer):
    """The same model on local layers."""
    from megatron.core.ssm import mamba_mixer
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    mamba_mixer.HAVE_MAMBA_SSM, mamba_mixer.ExtendedRMSNorm = True, StockNorm
    mamba_mixer.mamba_split_conv1d_scan_combined = stock_kernel
    mamba, attention = spec.submodules.mamba_layer.submodules, spec.submodules.attention_layer
    mamba.norm = sys.modules[spec.module.__module__].TENorm = layer.input_layernorm
    spec.submodules.final_norm = layer.input_layernorm  # Since 0.21.
    mamba.sharded_state_dict_keys_map = {"norm.": "mixer.in_proj.layer_norm_"}
    mamba.mixer.submodules.in_proj = ColumnParallelLinear
    mamba.mixer.submodules.out_proj = RowParallelLinear
    for name in ("input_layernorm", "self_attention", "sharded_state_dict_keys_map"):
        setattr(attention.submodules, name, getattr(layer, name))
    return spec


def hybrid_model(config, spec=None, pattern="M*", **options):
    from megatron.core import parallel_state
    from megatron.core.models.mamba import MambaModel
    from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec

    if megatron_release() >= (0, 17):
        options["hybrid_layer_pattern"] = pattern
    else:
        options |= {"hybrid_override_pattern": pattern, "hybrid_attention_ratio": 0.5}
    return MambaModel(
        config,
        spec(mamba_stack_spec) if spec else mamba_stack_spec,
        vocab_size=JOB.vocabulary,
        max_sequence_length=128,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        **options,
    )


class Hybrid(hybrids.SplitTrainer):
    def build_gpt(self):
        if on_npu_side():
            return hybrid_model(self.config)
        return hybrid_model(self.config, lambda s: stock_spec(s, self.layer_spec().submodules))


@pytest.fixture(scope="module")
def stock():
    return on_reference(hybrids.train, Hybrid, JOB)[0]


def train_and_look():
    import importlib.util

    run = hybrids.train(Hybrid, JOB)
    return run, [name for name in ("mamba_ssm", "causal_conv1d") if importlib.util.find_spec(name)]


@pytest.mark.feature("Mamba-2 hybrid")
def test_training_matches_stock_and_no_package_is_faked(stock):
    ((run, packages),) = on_npu(train_and_look)
    assert_same_run(run, stock)
    assert not packages


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(job_with(tp=2), id="tp", marks=pytest.mark.slow),
        pytest.param(job_with(tp=2, sequence_parallel=True), id="sp"),
        pytest.param(job_with(context_parallel_size=2), id="cp"),
        pytest.param(
            job_with(context_parallel_size=2, use_mamba_mem_eff_path=False),
            id="cp, separate kernels",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_two_ranks_train_as_one_stock_rank(stock, job):
    for run in on_npu(hybrids.train, Hybrid, job, world=2):
        assert_same_run(run, stock)


@pytest.mark.slow
def test_a_bf16_job_resumes_exactly(tmp_path):
    job = job_with(tp=2).but(dtype=torch.bfloat16, distributed_optimizer=True)
    whole = on_npu(hybrids.train_and_save, Hybrid, job, tmp_path, world=2)
    assert on_npu(hybrids.resume, Hybrid, job, tmp_path, world=2) == whole


def packing_error(job, bounds):
    return hybrids.packing_error(Hybrid(job).gpt.decoder.layers[0].mixer, bounds)


@pytest.mark.megatron(since="0.16")
@pytest.mark.parametrize(("ranks", "bounds"), [(1, [0, 2, 9, 80]), (2, [0, 4, 12, 80])])
def test_packed_sequences_do_not_see_each_other(ranks, bounds):
    job = job_with(context_parallel_size=ranks)
    assert max(on_npu(packing_error, job, bounds, world=ranks)) < 1e-5


def build():
    return error_of(Hybrid, JOB)


@pytest.mark.slow
def test_without_the_patch_megatron_asks_for_mamba_ssm():
    assert "MambaSSM is not installed" in on_npu(build, disable=["mamba"])[0]
