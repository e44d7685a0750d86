"""Any patch can be turned off alone, and then nobody launches its operators."""

import re

import pytest
import torch

from npu_adapter.patching.catalogue import built_in_patches
from tests.support import pretrain, stock_mends
from tests.support.moe import operators_of
from tests.support.rank import device
from tests.support.ranks import ROOT, RankFailure, on_npu

PATCHES = {patch.name: patch for patch in built_in_patches()}
# A dense layer and one of grouped experts, under the default spec and fusions. Some kernels take
# only half precision, and fp16 hides less than bf16.
FLAGS = f"""
    {pretrain.LLAMA} --num-experts 4 --moe-layer-freq [0,1] --moe-grouped-gemm --moe-permute-fusion
    --moe-token-dispatcher-type alltoall --train-iters 2 --micro-batch-size 2 --global-batch-size 2
    --fp16 --loss-scale 1024 --accumulate-allreduce-grads-in-fp32
"""
LAUNCHED = {
    *("attention", "grad_accumulation", "grouped_matmul", "norm", "optimizer_step", "rope"),
    *("swiglu", "token_permute"),
}
#: Without these the job cannot run.
ESSENTIAL = {"hccl", "megatron_source", "te_spec"}
NVIDIAS = re.compile(r"(?i)install\b.*(\bTE\b|transformer.?engine|apex|flash.attn|triton|nvidia)")


def with_padding(batches, model):
    batch = {name: value.to(device()) for name, value in next(batches).items()}
    padding = torch.zeros_like(batch["tokens"], dtype=torch.bool)
    padding[0, :3] = padding[1, -5:] = True
    inputs = batch["tokens"], batch["position_ids"], padding[:, None, None]
    losses = model(*inputs, labels=batch["labels"])
    return losses, lambda losses: pretrain._loss((~padding).float(), losses)


def gradients(iteration, model):
    return {name: p.main_grad.to("cpu", copy=True) for name, p in model.named_parameters()}


def train_here(folder, off):
    pretrain._forward = with_padding
    if off == "dataset_helpers":  # Stock Megatron builds it with a Makefile that no wheel has.
        stock_mends.skip_building_extensions()
    job = pretrain.pretrain_here, folder, FLAGS.split(), gradients
    if off and not PATCHES[off].operators:
        return job[0](*job[1:]), set()  # The profiler is dear.
    report, operators = operators_of(*job)
    return report, {name.rpartition("::")[2] for name in operators}


def train(folder, off=None):
    return on_npu(train_here, folder, off, disable=[off] if off else [], init=False, training=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def with_all(folder):
    return train(folder)[0]


def test_the_job_launches_the_kernels(with_all):
    assert {name for name, p in PATCHES.items() if with_all[1] & set(p.operators)} == LAUNCHED


def marks_of(patch):
    if patch.fix or patch.framework:
        return [pytest.mark.slow, pytest.mark.long]
    return [] if patch.name in LAUNCHED else [pytest.mark.slow]


@pytest.mark.parametrize("name", [pytest.param(n, marks=marks_of(p)) for n, p in PATCHES.items()])
def test_a_patch_is_turned_off_alone(name, folder, with_all):
    if name in ESSENTIAL:
        with pytest.raises(RankFailure, match=f"NPU_ADAPTER_DISABLE={name}") as failure:
            train(folder, name)
        assert not NVIDIAS.search(f"{failure.value}{failure.value.output}")
        assert not re.search(r"iteration +1/", failure.value.output)
        return
    results = train(folder, name)
    (report, operators), (expected, _) = results[0], with_all
    assert operators.isdisjoint(PATCHES[name].operators)
    assert not NVIDIAS.search(results.output) and "using plain torch" not in results.output
    assert report["losses"] == pytest.approx(expected["losses"], rel=2e-4)
    for key, wanted in expected["observed"][0].items():
        assert (report["observed"][0][key] - wanted).norm() <= 5e-3 * wanted.norm(), key


def test_each_operator_that_ops_calls_has_a_switch():
    source = "".join(path.read_text() for path in (ROOT / "npu_adapter/ops").rglob("*.py"))
    called = set(re.findall(r"(?:torch_npu|ops\.npu)\.(npu_\w+)\(", source))
    assert called | {"_fused_adamw_"} == {name for p in PATCHES.values() for name in p.operators}


def calls_of_other_code():
    """What the SSM layers, LoRA, context parallelism, generation and the sliced Adam call."""
    from npu_adapter.ops import attention, optimizer_step, paged_attention
    from npu_adapter.ops.grouped_matmul import grouped_matmul
    from npu_adapter.ops.masked_softmax import masked_softmax
    from npu_adapter.ops.norm import rms_norm

    torch.manual_seed(0)
    x = torch.randn(32, 1, 2, 32).to(device())
    half, rows, options = x.half(), x[:, 0, 0], attention.Options(0.2, causal=True)

    def adamw():
        state = [rows.clone(), rows.sin(), rows.cos(), rows.square()]
        rates = {"lr": 0.1, "beta1": 0.9, "beta2": 0.95, "eps": 1e-3, "weight_decay": 0.1}
        optimizer_step.adamw([state], optimizer_step.step_count(3), **rates)
        return state

    def ring_step():
        block = attention.block_forward(x, x, x, options)
        return attention.block_backward(x, x, x, x, *block[:2], options, block.replay)

    return {
        "attention": ring_step,
        "grouped_matmul": lambda: grouped_matmul(rows, [rows, rows.sin()], [12, 20]),
        "masked_softmax": lambda: masked_softmax(rows[None, None], rows > 1),
        "norm": lambda: rms_norm(x, rows[0], 1e-5),
        "optimizer_step": adamw,
        "paged_attention": lambda: paged_attention.unpaged_attention(
            half[:1], half, half, 20, options
        ),
    }


def undo_and_apply():
    import npu_adapter
    from npu_adapter.ops.fallback import fallbacks

    for name, call in calls_of_other_code().items():
        runs = []
        for switch in npu_adapter.undo, npu_adapter.apply:
            switch(name)
            result, operators = operators_of(call)
            runs.append(result)
            launched = {each.rpartition("::")[2] for each in operators}
            assert launched.isdisjoint(PATCHES[name].operators) == (switch is npu_adapter.undo), (
                name
            )
        tolerance = 2e-3 if name == "paged_attention" else 1e-4  # That kernel takes no fp32.
        torch.testing.assert_close(*runs, rtol=tolerance, atol=tolerance)
    assert not fallbacks


def test_undo_and_apply_reach_every_caller_of_a_kernel():
    on_npu(undo_and_apply)
