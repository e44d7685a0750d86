"""Reference: stock Megatron in fp32, and in bf16 the same job with no gradient put off."""

import pytest
import torch

from tests.support import arguments, overlap, specs
from tests.support.overlap import assert_same, share, train_each
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import installed_version, release_of

RELEASE = release_of(installed_version())
pytestmark = pytest.mark.skipif(RELEASE < (0, 14), reason="the patch begins with 0.14")

EXPERTS = specs.configured(
    specs.MODELS["moe"].but(
        spec="te", steps=2, batch=6, dtype=torch.bfloat16, optimizer={"lr": 1e-5}
    ),
    expert_model_parallel_size=2,
    moe_grouped_gemm=True,
    gradient_accumulation_fusion=True,
)
# Reduced in buckets as gradients get ready, so that a hook which runs early loses one.
EXPERTS = EXPERTS.but(ddp={"overlap_grad_reduce": True, "bucket_size": 1000})


def combined(job):
    return specs.configured(job, overlap_moe_expert_parallel_comm=True)


def delayed(job):
    return specs.configured(combined(job), delay_wgrad_compute=True)


@pytest.mark.feature("Delayed weight gradients under the experts' all-to-alls")
@pytest.mark.deterministic
def test_the_combined_schedule_trains_alike_and_the_delay_hides_more():
    jobs = [EXPERTS, combined(EXPERTS), delayed(EXPERTS)]
    for plain, together, later in on_npu(train_each, jobs, world=2):
        assert_same(together, plain, 2e-2)
        assert_same(later, together, 1e-5)
        if plain["usage"]:
            shares = [share(run["usage"], "all_to_all") for run in (plain, together, later)]
            assert 0 == shares[0] < shares[1] < shares[2]


class DelayedInFp32(overlap.Trainer):
    """Megatron's config refuses the schedule in fp32, where it runs all the same."""

    def build_gpt(self):
        self.config.overlap_moe_expert_parallel_comm = self.config.delay_wgrad_compute = True
        return super().build_gpt()


def test_in_fp32_every_gradient_is_stock_megatrons():
    job = specs.configured(EXPERTS.but(spec="local", dtype=torch.float32), moe_grouped_gemm=False)
    unfused = specs.configured(job, gradient_accumulation_fusion=False)
    gathering = specs.configured(unfused, moe_token_dispatcher_type="allgather")
    stock = on_reference(train_each, [gathering], world=2)
    ours = on_npu(train_each, [job, unfused], DelayedInFp32, world=2)
    for runs, (expected,) in zip(ours, stock, strict=True):
        for run in runs:
            assert_same(run, expected, 1e-5)
            assert not run["usage"] or share(run["usage"], "all_to_all") > 0


class NeverAsked(overlap.Trainer):
    """As with an adapter whose wrapper does not pass ``backward_dw`` on."""

    def build_gpt(self):
        model = super().build_gpt()
        for layer in model.decoder.layers:
            layer.self_attention.backward_dw = lambda: None
        return model


def variants():
    unfused = specs.configured(EXPERTS, gradient_accumulation_fusion=False)
    local = specs.configured(EXPERTS.but(spec="local"), moe_grouped_gemm=False, add_qkv_bias=True)
    split = specs.configured(
        EXPERTS.but(tp=2, batch=2), sequence_parallel=True, expert_tensor_parallel_size=1
    )
    split = split.but(groups={"expert_tensor_parallel_size": 1})
    both = specs.configured(split, tp_comm_overlap=True)
    pairs = [train_each([combined(job), delayed(job)]) for job in (unfused, local, split, both)]
    return [*pairs, train_each([combined(EXPERTS), delayed(EXPERTS)], NeverAsked)]


@pytest.mark.slow
@pytest.mark.deterministic
def test_without_fusion_under_the_local_spec_with_tensor_parallelism_and_when_never_asked():
    for pairs in on_npu(variants, world=2):
        for together, later in pairs:
            assert_same(later, together, 1e-5)
            if later["usage"]:
                assert share(later["usage"], "all_to_all") > share(together["usage"], "all_to_all")


@pytest.mark.skipif(RELEASE < (0, 18), reason="Megatron has the option from 0.18")
@pytest.mark.deterministic
def test_the_experts_weight_gradients_run_under_the_dispatchs_backward():
    asked = specs.configured(EXPERTS, overlap_dispatch_backward_with_experts_wgrad=True)
    for plain, got in on_npu(train_each, [EXPERTS, asked], world=2):
        assert_same(got, plain, 1e-5)
        if got["usage"]:
            assert share(got["usage"], "all_to_all") > share(plain["usage"], "all_to_all")


def parsed():
    args = arguments.validate(
        "--num-experts 2 --overlap-moe-expert-parallel-comm --delay-wgrad-compute "
        "--overlap-grad-reduce --no-gradient-accumulation-fusion"
    )
    return args.delay_wgrad_compute, arguments.validate("--delay-wgrad-compute").delay_wgrad_compute


def test_the_flag_needs_no_transformer_engine_and_is_dropped_without_its_schedule():
    assert on_npu(parsed, init=False, training=True) == [(True, False)]
