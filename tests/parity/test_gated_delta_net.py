"""Reference: the torch route that stock Megatron's gated delta net takes in deterministic mode."""

import pytest
import torch

from tests.support import hybrids, stock_mends
from tests.support.errors import error_of
from tests.support.gpt import Job
from tests.support.rank import on_npu_side
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

pytestmark = pytest.mark.megatron(since="0.16")

SIZES = {
    "experimental_attention_variant": "gated_delta_net",
    "linear_attention_freq": [1, 0],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
JOB = Job(sequence=72, batch=2, micro_batch=2, steps=3, config=SIZES)


def job_with(tp=1, **config):
    return JOB.but(tp=tp, config={**SIZES, **config})


def block_spec(config):
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as specs
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    if not on_npu_side():
        attention = get_gpt_layer_local_spec(normalization=config.normalization)
        return stock_mends.delta_net_on_local_layers(config, attention)
    return specs.get_transformer_block_with_experimental_attention_variant_spec(config)


class DeltaNet(hybrids.SplitTrainer):
    def layer_spec(self):
        return block_spec(self.config)


@pytest.fixture(scope="module")
def stock():
    return on_reference(hybrids.train, DeltaNet, JOB)[0]


@pytest.mark.feature("Gated delta net")
def test_training_matches_stock(stock):
    assert_same_run(on_npu(hybrids.train, DeltaNet, JOB)[0], stock)


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(job_with(tp=2), id="tp"),
        pytest.param(job_with(tp=2, sequence_parallel=True), id="sp", marks=pytest.mark.slow),
        pytest.param(
            job_with(context_parallel_size=2), id="cp", marks=pytest.mark.megatron(since="0.18")
        ),
    ],
)
def test_two_ranks_train_as_one_stock_rank(stock, job):
    for run in on_npu(hybrids.train, DeltaNet, job, world=2):
        assert_same_run(run, stock)


class Materialised(DeltaNet):
    def build_gpt(self):
        return super().build_gpt().to("meta").to_empty(device="npu")


def test_parameters_that_leave_the_meta_device_are_reduced_alike(stock):
    for run in on_npu(hybrids.train, Materialised, job_with(tp=2), world=2):
        assert_same_run(run, stock)


@pytest.mark.slow
@pytest.mark.deterministic
def test_a_bf16_job_with_recomputation_resumes_exactly(tmp_path):
    full = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 2}
    job = job_with(tp=2, **full).but(dtype=torch.bfloat16, distributed_optimizer=True)
    whole = on_npu(hybrids.train_and_save, DeltaNet, job, tmp_path, world=2)
    assert on_npu(hybrids.resume, DeltaNet, job, tmp_path, world=2) == whole


def packing_error(job, bounds):
    layer = DeltaNet(job).gpt.decoder.layers[0].self_attention
    return hybrids.packing_error(layer, bounds, attention_mask=None)


def test_packed_sequences_do_not_see_each_other():
    assert on_npu(packing_error, JOB, [0, 2, 9, 80])[0] < 1e-5


@pytest.mark.megatron(since="0.18")
def test_packed_sequences_under_context_parallelism():
    job = job_with(context_parallel_size=2)
    assert max(on_npu(packing_error, job, [0, 4, 12, 80], world=2)) < 1e-5


def exchanged():
    import torch.distributed as dist
    from megatron.core.ssm.gated_delta_net import tensor_a2a_cp2hp, tensor_a2a_hp2cp

    from tests.support.gpt import start_megatron
    from tests.support.rank import device

    start_megatron(context_parallel_size=2)
    whole = torch.arange(48.0, device=device()).view(8, 1, 6)
    own = hybrids.own_tokens(whole)
    heads = tensor_a2a_cp2hp(own, 0, -1, dist.group.WORLD, split_sections=[2, 4])
    back = tensor_a2a_hp2cp(heads, 0, -1, dist.group.WORLD, split_sections=[1, 2])
    return heads, torch.equal(back, own)


def test_the_all_to_alls_that_frameworks_import():
    whole = torch.arange(48.0).view(8, 1, 6)
    found = on_npu(exchanged, world=2)
    for (heads, came_back), channels in zip(found, ([0, 2, 3], [1, 4, 5]), strict=True):
        assert torch.equal(heads, whole[..., channels]) and came_back


def build():
    return error_of(DeltaNet, JOB)


@pytest.mark.slow
def test_off_the_error_names_the_switch():
    assert "DISABLE=gated_delta_net" in on_npu(build, disable=["gated_delta_net"])[0]
