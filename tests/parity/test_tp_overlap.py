"""Reference: stock Megatron without the overlap, and for our own layers the same job without it."""

import pytest
import torch

from npu_adapter.errors import UnsupportedError
from tests.support import gpt, overlap, specs
from tests.support.chips import ranks_are_a5
from tests.support.overlap import assert_same, share, train_each
from tests.support.pretrain import LLAMA, pretrain
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import installed_version, release_of

RELEASE = release_of(installed_version())
pytestmark = pytest.mark.skipif(RELEASE < (0, 14), reason="the patch begins with 0.14")

FUSED = ("npu_all_gather_base_mm", "npu_mm_reduce_scatter_base")
# Ten rows for each rank, which four pieces share unevenly.
SMALL = gpt.Job(
    tp=2, steps=2, sequence=10, batch=4, micro_batch=2, config={"sequence_parallel": True}
)
WIDE = specs.configured(
    SMALL.but(dtype=torch.bfloat16, spec="te", batch=2, optimizer={"lr": 1e-5}),
    num_layers=1,
    hidden_size=256,
    kv_channels=128,
    ffn_hidden_size=512,
    gradient_accumulation_fusion=True,
)


def overlapped(job, **settings):
    return specs.configured(job, tp_comm_overlap=True, **settings)


@pytest.mark.feature("Tensor-parallel overlap")
def test_the_fused_operators_serve_one_group_and_pieces_the_next():
    jobs = [WIDE, overlapped(WIDE), overlapped(WIDE)]
    for plain, fused, other_group in on_npu(train_each, jobs, world=2, deterministic=False):
        assert_same(fused, plain, 2e-2)
        assert_same(other_group, plain, 2e-2)
        if fused["usage"]:
            # Forward three and backward two gathers; the output layer's is among the first.
            wanted = [0, 0] if ranks_are_a5() else [5, 2]
            assert [fused["usage"].launches[name] for name in FUSED] == wanted
            assert share(fused["usage"], "all_gather", "reduce_scatter") > 0.7
            assert [other_group["usage"].launches[name] for name in FUSED] == [0, 0]


def test_pieces_train_as_stock_megatron():
    jobs = [SMALL, SMALL.but(llama=False)]
    asked = [overlapped(jobs[0]), overlapped(jobs[1], tp_comm_overlap_pieces=16)]
    # Stock Megatron has sequence parallelism only with NVIDIA's norms.
    jobs = [specs.configured(job, sequence_parallel=False) for job in jobs]
    runs = zip(
        on_npu(train_each, asked, world=2), on_reference(train_each, jobs, world=2), strict=True
    )
    for ours, theirs in runs:
        for got, wanted in zip(ours, theirs, strict=True):
            assert_same(got, wanted, 1e-4)
            assert not got["usage"] or share(got["usage"], "all_gather", "reduce_scatter") > 0.7


class Adapted(overlap.Trainer):
    """As under LoRA: frozen linears, and an adapter that reads the norm's gathered output."""

    def build_gpt(self):
        model = super().build_gpt()
        first, second = model.decoder.layers
        for linear in (first.mlp.linear_fc1, first.mlp.linear_fc2, second.mlp.linear_fc1):
            linear.weight.requires_grad_(False)
        linear = second.mlp.linear_fc1
        # By this Megatron-Bridge decides whether its adapter gathers for itself.
        assert linear.ub_overlap_ag_fprop == self.config.tp_comm_overlap
        linear.return_layernorm_output = linear.return_layernorm_output_gathered = True

        def adapt(module, inputs, results):
            (output, normed), bias = results
            return output + normed.repeat(1, 1, output.shape[-1] // normed.shape[-1]), bias

        linear.register_forward_hook(adapt)
        return model


def our_layers():
    te = specs.configured(SMALL.but(spec="te"), gradient_accumulation_fusion=True)
    recomputed = specs.configured(
        te.but(llama=False, ddp={"overlap_grad_reduce": True}),
        recompute_granularity="full",
        recompute_method="uniform",
        recompute_num_layers=1,
    )
    latent = specs.configured(te, **specs.MODELS["mla"].config)
    return [
        train_each([job, overlapped(job)], trainer)
        for job, trainer in [
            (recomputed, overlap.Trainer),
            (latent, overlap.Trainer),
            (te, Adapted),
        ]
    ]


@pytest.mark.slow
def test_our_layers_with_recomputation_latent_attention_and_adapters():
    for pairs in on_npu(our_layers, world=2):
        for plain, got in pairs:
            assert_same(got, plain, 1e-4)
            if got["usage"]:
                assert share(got["usage"], "all_gather") > share(plain["usage"], "all_gather")


def routes():
    """Why the fused operators are not used in two cases, and the product in the second."""
    import socket
    from unittest import mock

    import torch.distributed as dist
    import torch_npu

    from npu_adapter.ops import tp_overlap

    x = torch.ones(4, 256, dtype=torch.bfloat16, device="npu")
    w = torch.ones(256, 8, dtype=torch.bfloat16, device="npu")
    with mock.patch.object(socket, "gethostname", return_value=f"host{dist.get_rank()}"):
        apart = tp_overlap.why_not_fused(x, w, dist.new_group())
    group = dist.new_group()
    missing = RuntimeError("aclnnAllGatherMatmulGetWorkspaceSize not in libopapi.so")
    with mock.patch.object(torch_npu, "npu_all_gather_base_mm", side_effect=missing):
        product = tp_overlap.gather_matmul(x, w, group)[0]
    with pytest.raises(UnsupportedError, match="--tp-comm-overlap-pieces must be 1 or more"):
        gpt.transformer_config(overlapped(SMALL, tp_comm_overlap_pieces=0))
    return apart, tp_overlap.why_not_fused(x, w, group), product.flatten().tolist()


def test_ranks_on_two_hosts_or_a_cann_without_the_operators_take_pieces():
    for apart, missing, product in on_npu(routes, world=2, deterministic=False):
        if ranks_are_a5():
            assert apart == missing == "they are not documented for 2 ranks on this chip"
        else:
            assert "spans hosts" in apart and "this CANN does not have" in missing
        assert product == [256] * 64


def outcomes_of_the_checks():
    from types import SimpleNamespace
    from unittest import mock

    import torch_npu

    from npu_adapter.acceptance import timings, worker
    from npu_adapter.acceptance.kernels import tp_overlap

    def outcome(name="fused_matmuls"):
        return worker.run(f"kernels.{name}", "unused")["outcome"]

    gather, scatter = (getattr(torch_npu, name) for name in FUSED)
    off = [
        lambda *args, **kwargs: [t * 1.04 for t in gather(*args, **kwargs)],
        lambda *args: scatter(*args) * 1.04,
    ]
    found = [outcome("matmuls_in_pieces"), outcome()]
    for name, wrong in zip(FUSED, off, strict=True):
        with mock.patch.object(torch_npu, name, wrong):
            found.append(outcome())
    tp_overlap.size = {real: timings.size(real) for real in (4096, 12288)}.get
    with mock.patch.object(timings, "emulator", SimpleNamespace(is_running=lambda: False)):
        return found, tp_overlap.tp_overlap()


def test_npu_adapter_check_catches_a_fused_operator_that_is_four_percent_off():
    for found, times in on_npu(outcomes_of_the_checks, world=2, deterministic=False):
        # An A5 never launches them.
        assert found == ["right"] * 2 + ["right" if ranks_are_a5() else "wrong"] * 2
        assert len(times) == 5 and times["kernel_ms"] > 0 and times["replaced_ms"] > 0


def pieces_and_share(iteration, model):
    from npu_adapter import emulator

    under = share(emulator.usage(), "all_gather") if emulator.is_running() else 1
    return model.config.tp_comm_overlap, model.config.tp_comm_overlap_pieces, under > 0.7


@pytest.mark.slow
def test_mindspeeds_flags_turn_it_on_in_megatrons_trainer(tmp_path):
    flags = f"{LLAMA} --tensor-model-parallel-size 2 --sequence-parallel --train-iters 2"
    plain = pretrain(tmp_path, flags, world=2)[0]
    asked = f"{flags} --use-ascend-coc --coc-parallel-num 8"
    got = pretrain(tmp_path, asked, world=2, after_step=pieces_and_share)[0]
    assert got["observed"][-1] == (True, 8, True)
    for name in ("losses", "grad_norms"):
        assert got[name] == pytest.approx(plain[name], rel=1e-5)
