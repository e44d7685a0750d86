"""Reference: stock Megatron in fp32, and for what it cannot run, the same job without the flag."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from tests.support import arguments, fp8_jobs, overlap, specs
from tests.support.differential import forget_the_last_model
from tests.support.interleaved import Interleaved
from tests.support.kernels import needs_emulator
from tests.support.overlap import assert_same, share, train_each
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import installed_version, release_of

RELEASE = release_of(installed_version())
pytestmark = pytest.mark.skipif(RELEASE < (0, 14), reason="the patch begins with 0.14")

PLAIN = specs.configured(
    specs.MODELS["moe"].but(spec="te", steps=2, optimizer={"lr": 1e-5}),
    expert_model_parallel_size=2,
    moe_grouped_gemm=True,
    gradient_accumulation_fusion=True,
)
# Reduced in buckets as gradients get ready, so that a hook which runs early loses one.
PLAIN = PLAIN.but(ddp={"overlap_grad_reduce": True, "bucket_size": 1000})
HALF = PLAIN.but(dtype=torch.bfloat16)
# Any other order of rows within a sum changes a bf16 gradient by a rounding or two.
TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2**-7}
STEPS = "token_dispatch", "dispatch_postprocess", "combine_preprocess", "token_combine"
SEQUENTIAL = specs.configured(PLAIN.but(spec="local"), moe_grouped_gemm=False)
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def overlapped(job, **settings):
    return specs.configured(job, moe_alltoall_overlap_comm=True, **settings)


def assert_hidden(run, least=0.5):
    assert not run["usage"] or share(run["usage"], "all_to_all") >= least


@pytest.mark.feature("The experts' all-to-alls under their matmuls")
def test_every_gradient_is_stock_megatrons_and_half_of_the_bytes_are_hidden():
    stock = specs.configured(
        SEQUENTIAL, gradient_accumulation_fusion=False, moe_token_dispatcher_type="allgather"
    )
    jobs = [overlapped(SEQUENTIAL), overlapped(PLAIN)]
    references = on_reference(train_each, [stock], world=2)
    for runs, (wanted,) in zip(on_npu(train_each, jobs, world=2), references, strict=True):
        assert_same(runs[0], wanted, 1e-5)
        # The two specs name their parameters differently.
        assert runs[1]["losses"] == pytest.approx(wanted["losses"], rel=1e-5)
        norms = [sorted(g.norm().item() for g in r["gradients"][-1].values()) for r in runs]
        assert norms[1] == pytest.approx(norms[0], rel=1e-4)
        for run in runs:
            assert_hidden(run)


class Watched(overlap.Trainer):
    """Only rank 0 has hooks, so the ranks call their experts differently."""

    def build_gpt(self):
        model, self.seen = super().build_gpt(), []
        experts = model.decoder.layers[0].mlp.experts
        if dist.get_rank() == 0:
            experts.register_forward_hook(lambda _, given, made: self.note(*given, made[0]))
            fc1 = model.decoder.layers[1].mlp.experts.linear_fc1
            fc1.register_full_backward_hook(lambda _, __, gradients: self.note(gradients[0]))
        experts.linear_fc2.weight0.register_hook(self.note)
        experts.linear_fc1.weight0.requires_grad_(False)
        return model

    def note(self, *tensors):
        self.seen += [tensor.detach().cpu().clone() for tensor in tensors]


class Wrapped(Watched):
    """Rank 0 reads and changes what each step returns, and prunes, which replaces a weight."""

    def build_gpt(self):
        self.seen = []
        return overlap.Trainer.build_gpt(self)

    def place(self, gpt):
        first, second, third = (layer.mlp for layer in super().place(gpt).decoder.layers)
        if dist.get_rank() == 0:
            for step in STEPS:
                self.wrap(first.token_dispatcher, step)
            self.wrap(second, "dispatch")
            prune.identity(third.experts.linear_fc2, "weight1")
        return gpt

    def wrap(self, owner, name):
        method = getattr(owner, name)

        @functools.wraps(method)
        def wrapper(*args):
            made = method(*args)
            first, *rest = [made] if torch.is_tensor(made) else made
            self.note(first, *(tensor.float() for tensor in rest))
            return (first * 0.75, *rest) if rest else first * 0.75

        setattr(owner, name, wrapper)


def what_users_see(jobs, kind=Watched):
    from megatron.core import parallel_state

    found = []
    for job in jobs:
        trainer = kind(specs.configured(job, gradient_accumulation_fusion=False))
        trainer.train_step()
        inputs = trainer.model_inputs(trainer.micro_batches()[0])
        loss = trainer.gpt(**inputs | {"labels": None}).square().mean()
        layer = trainer.gpt.decoder.layers[1]
        # The first pass goes by the experts' weights, and must leave nothing for the second.
        for module in (layer.mlp.router, layer.mlp.experts, layer.mlp.experts):
            trainer.note(*torch.autograd.grad(loss, [*module.parameters()], retain_graph=True))
        found.append([*trainer.seen, *trainer.gradients[0].values()])
        parallel_state.destroy_model_parallel()
    return found


def test_hooks_on_one_rank_frozen_weights_and_autograd_grad_see_no_difference():
    for plain, ours in on_npu(what_users_see, [PLAIN, overlapped(PLAIN)], world=2):
        torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    "tp", [1, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.long])], ids="tp{}".format
)
def test_nor_do_wrappers_of_the_layer_or_the_dispatcher(tp):
    job = specs.configured(PLAIN.but(tp=tp), sequence_parallel=tp > 1, num_layers=3)
    ranks = on_npu(what_users_see, [job, overlapped(job)], Wrapped, world=2 * tp)
    for plain, ours in ranks:
        for wanted, found in zip(plain, ours, strict=True):
            assert (found - wanted).norm() <= TOLERANCE[job.dtype] * wanted.norm()
    assert "hides little, because MoELayer.dispatch is replaced" in ranks.output


def compared(jobs, world=2, trainer=overlap.Trainer):
    pairs = [each for job in jobs for each in (job, overlapped(job))]
    for runs in on_npu(train_each, pairs, trainer, world=world):
        for job, plain, ours in zip(jobs, runs[::2], runs[1::2], strict=True):
            assert_same(ours, plain, TOLERANCE[job.dtype])
            yield ours


@pytest.mark.slow
def test_half_precision_the_local_spec_one_expert_a_rank_padding_and_recomputation():
    local = HALF.but(spec="local")
    jobs = [
        specs.configured(HALF, recompute_granularity="selective", recompute_modules=["moe_act"]),
        specs.configured(local, recompute_granularity="selective", recompute_modules=["moe"]),
        specs.configured(local, gemm_gradient_accumulation_fusion=True, num_moe_experts=2),
        specs.configured(
            HALF,
            gradient_accumulation_fusion=False,
            moe_expert_capacity_factor=0.9,
            moe_pad_expert_input_to_capacity=True,
        ),
    ]
    for run in compared(jobs):
        assert_hidden(run)


class Skewed(overlap.Trainer):
    """Every token goes to the experts of one rank."""

    def place(self, gpt):
        gpt = super().place(gpt)
        for layer in gpt.decoder.layers:
            gating = layer.mlp.router.gating
            favour = torch.tensor([50.0, 50, 0, 0], device=self.device)
            layer.mlp.router.gating = lambda x, gating=gating, by=favour: gating(x) + by.to(x.dtype)
        return gpt


@pytest.mark.slow
@pytest.mark.long
def test_a_rank_without_tokens():
    assert len(list(compared([HALF, HALF.but(spec="local"), SEQUENTIAL], trainer=Skewed))) == 6


@pytest.mark.slow
@pytest.mark.long
def test_experts_that_are_split_over_tensor_parallel_ranks():
    split = specs.configured(PLAIN.but(tp=2), sequence_parallel=True)
    jobs = [split, specs.configured(split, num_moe_experts=2)]
    for run in compared(jobs, world=4):
        assert_hidden(run)
    for plain, ours in on_npu(what_users_see, [split, overlapped(split)], world=4):
        torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-7)


class Staged(overlap.Trainer):
    def start(self):
        forget_the_last_model()
        super().start()


class VirtualStages(Interleaved, Staged):
    pass


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(("trainer", "chunks"), [(Staged, None), (VirtualStages, 2)])
def test_pipelines(trainer, chunks):
    settings = {"num_layers": 4, "virtual_pipeline_model_parallel_size": chunks}
    jobs = [PLAIN, specs.configured(PLAIN, **FULL), SEQUENTIAL]
    jobs = [specs.configured(job.but(pp=2, batch=8), **settings) for job in jobs]
    for run in compared(jobs, world=4, trainer=trainer):
        assert_hidden(run)


class LowRank(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, like = base.requires_grad_(False), base.weight0
        self.down = torch.nn.Parameter(like[:2].detach().clone())
        self.up = torch.nn.Parameter(like[:, :2].detach().clone())
        self.down.allreduce = self.up.allreduce = False

    def forward(self, x, counts):
        y, bias = self.base(x, counts)
        return y + x @ self.down.T @ self.up.T, bias


class Tuned(overlap.Trainer):
    """Each layer is trained in another way, and passes of other kinds come between the steps."""

    def place(self, gpt):
        first, second, third, fourth = (layer.mlp for layer in super().place(gpt).decoder.layers)
        for module in gpt.embedding, gpt.decoder.layers[0], second.experts, third.router:
            module.requires_grad_(False)
        first.experts.requires_grad_(True)  # Neither its tokens nor their weights have a gradient.
        if self.config.moe_grouped_gemm:
            fourth.experts.linear_fc1 = LowRank(fourth.experts.linear_fc1)
        if not self.config.gradient_accumulation_fusion:  # Megatron's would get a weight's alias.
            layer = gpt.decoder.layers[2]
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        return gpt

    def train_step(self):
        inputs = self.model_inputs(self.micro_batches()[0])
        with torch.no_grad():
            evaluated, trained = (self.gpt.train(mode)(**inputs) for mode in (False, True))
        torch.testing.assert_close(evaluated, trained)
        return super().train_step()


@pytest.mark.slow
@pytest.mark.long
def test_frozen_parts_lora_evaluation_dropped_tokens_and_torchs_checkpoint():
    gathered = PLAIN.ddp | {"overlap_param_gather": True}
    jobs = [
        PLAIN.but(distributed_optimizer=True, ddp=gathered),
        specs.configured(PLAIN, moe_expert_capacity_factor=0.6, recompute_activation_function=True),
        *(specs.configured(job, gradient_accumulation_fusion=False) for job in (PLAIN, SEQUENTIAL)),
    ]
    jobs = [specs.configured(job, num_layers=4) for job in jobs]
    assert len(list(compared(jobs, trainer=Tuned))) == 8


def in_fp8_with_and_without(recipe):
    job = specs.configured(fp8_jobs.MOE, expert_model_parallel_size=2)
    return [fp8_jobs.train(fp8_jobs.in_fp8(each, recipe)) for each in (job, overlapped(job))]


@needs_emulator
@pytest.mark.slow
@pytest.mark.long
@pytest.mark.deterministic
@pytest.mark.megatron(since="0.16")
def test_in_fp8_the_flag_changes_no_bit():
    ranks = on_npu(in_fp8_with_and_without, "tensorwise", world=2)
    assert "get their scales, all at once" in ranks.output
    for plain, ours in ranks:
        assert ours["losses"] == plain["losses"] and fp8_jobs.apart(ours, plain) == 0


def parsed():
    flags = "--num-experts 2 --moe-alltoall-overlap-comm --moe-token-dispatcher-type"
    kinds = "alltoall", "allgather"
    return [arguments.validate(f"{flags} {kind}").moe_alltoall_overlap_comm for kind in kinds]


def test_the_flag_is_dropped_where_no_all_to_all_runs():
    ranks = on_npu(parsed, init=False, training=True)
    assert ranks == [[True, False]] and "the experts wait for their tokens" in ranks.output
