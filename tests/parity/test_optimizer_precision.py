"""Reference: stock Megatron with fp32 master weights and moments, and the uninterrupted run."""

import pytest
import torch

from tests.support.checkpoints import BY_BUCKET, FORMATS, assert_same, without
from tests.support.errors import error_of
from tests.support.kernels import needs_emulator
from tests.support.optimizers import (
    PLAIN,
    aware,
    footprint,
    fresh,
    moves_between,
    resumes_exactly,
    trained,
    wide_state,
)
from tests.support.pretrain import LLAMA, pretrain
from tests.support.ranks import on_npu, on_reference
from tests.support.releases import syncs_of_a_step

BF16_MOMENTS = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}
FP16_MOMENTS = {"exp_avg_dtype": torch.float16, "exp_avg_sq_dtype": torch.float16}
BF16_GRADIENTS = aware(
    PLAIN.but(ddp={"grad_reduce_in_fp32": False}), main_grads_dtype=torch.bfloat16
)
FP16 = PLAIN.but(dtype=torch.float16, ddp={"grad_reduce_in_fp32": True})
FP32 = PLAIN.but(dtype=torch.float32)
ALL_FP16 = aware(FP16, main_params_dtype=torch.float16, **FP16_MOMENTS)


def each(function, jobs, *args):
    return [function(job, *args) for job in jobs]


def every_remainder():
    from npu_adapter.ops import half_state

    # Even and odd weights of both signs, zero, the largest, and the last before a power of two.
    uppers = torch.tensor([0x3F80, 0x3F81, -0x4080, -0x407F, 0, 0x7F7F, 0x3F7F], dtype=torch.int32)
    bits = (uppers[:, None] * 65536 + torch.arange(65536, dtype=torch.int32)).flatten()
    master = torch.cat([bits.view(torch.float32), torch.tensor([torch.inf, torch.nan])])
    weight = torch.empty(master.shape, dtype=torch.bfloat16, device="npu")
    remainder = torch.empty_like(weight, dtype=torch.int16)
    half_state.split(master.to("npu"), weight, remainder)
    return master, weight.cpu(), half_state.join(weight, remainder).cpu()


def test_a_weight_rounds_as_ever_and_only_a_tie_loses_its_last_bit():
    ((master, weight, joined),) = on_npu(every_remainder, init=False)
    torch.testing.assert_close(weight, master.bfloat16(), rtol=0, atol=0, equal_nan=True)
    assert joined[-1].isnan() and joined[-2] == torch.inf
    before, after = master[:-2].view(torch.int32), joined[:-2].view(torch.int32)
    assert torch.equal(before - after, (before & 0x1FFFF == 0x8000).int())


@pytest.mark.feature("Precision-aware optimizer")
def test_remainders_give_the_losses_and_weights_of_fp32_masters():
    ((expected,),) = on_reference(each, trained, [PLAIN])
    for plain, found in on_npu(each, trained, [PLAIN, aware()], world=2):
        for measure in ("losses", "grad_norms", "weights"):
            assert_same(found[measure], plain[measure])
        torch.testing.assert_close(found["state"], plain["state"], rtol=3e-7, atol=1e-9)
        assert found["losses"] == pytest.approx(expected["losses"], rel=2e-2)


def on_planted_gradients(job):
    """The optimizer alone. The gradients are so small that their squares underflow in fp16."""
    run, generator = fresh(job), torch.Generator().manual_seed(0)
    start, scale = run.weights(), run.optimizer.get_loss_scale().item()
    for _ in range(4):
        for _, param in sorted(run.gpt.named_parameters()):
            gradient = torch.randn(param.shape, generator=generator).bfloat16().float() * 2**-17
            param.main_grad.copy_(gradient * scale)
        run.optimizer.step()
    state = wide_state(run)
    for name, entry in state.items():
        entry["param"] -= start[name].flatten()
    return {key: torch.cat([state[name][key] for name in sorted(state)]) for key in entry}


def test_16_bit_state_is_as_close_as_its_dtype_allows():
    # The bound is on each tensor's relative error; for the weights, on that of their movement.
    cases = [
        (PLAIN, aware(**BF16_MOMENTS), 2**-8),
        (PLAIN, aware(**FP16_MOMENTS), 2**-11),
        (PLAIN, BF16_GRADIENTS, 1e-5),
        (FP32, aware(FP32, **BF16_MOMENTS), 2**-8),
        (FP16, aware(FP16), 1e-5),
        (FP16, ALL_FP16, 3e-2),
    ]
    plains, jobs, bounds = zip(*cases, strict=True)
    (expected,) = on_reference(each, on_planted_gradients, plains)
    (found,) = on_npu(each, on_planted_gradients, jobs)
    for index, (ours, stock, bound) in enumerate(zip(found, expected, bounds, strict=True)):
        for name, wanted in stock.items():
            assert (ours[name] - wanted).norm() < bound * wanted.norm(), (index, name)


@pytest.mark.megatron(since="0.15")
def test_weight_decay_may_be_an_l2_penalty():
    job = PLAIN.but(optimizer={"decoupled_weight_decay": False, "weight_decay": 0.5})
    ((plain, found),) = on_npu(each, on_planted_gradients, [job, aware(job)])
    torch.testing.assert_close(found, plain, rtol=1e-4, atol=1e-6)


def resume_in_each_format(folder):
    jobs = [aware(), aware(**FP16_MOMENTS), aware(BF16_GRADIENTS, **BF16_MOMENTS), ALL_FP16]
    for index, sharding in enumerate([*FORMATS, "torch"]):
        resumes_exactly(jobs[index % 4], folder / sharding, sharding)


@pytest.mark.feature("Precision-aware optimizer: exact resume")
def test_it_resumes_exactly(tmp_path):
    on_npu(resume_in_each_format, tmp_path, world=2)


def turn_on_and_off(folder):
    return moves_between(PLAIN, aware(), folder / "a"), moves_between(aware(), PLAIN, folder / "b")


def test_a_checkpoint_loads_with_the_flag_and_without(tmp_path):
    for straight, resumed in on_npu(turn_on_and_off, tmp_path)[0]:
        assert resumed == straight


def load_remainders(folder):
    run = fresh(PLAIN)
    run.run(1)
    for group in run.optimizer.param_groups:
        for master in group["params"]:
            master.copy_(torch.randint(-32768, 32768, master.shape))
    run.save(folder, BY_BUCKET)
    return error_of(fresh(aware()).load, folder, BY_BUCKET)


def test_transformer_engines_remainders_are_not_taken_for_weights(tmp_path):
    assert "TransformerEngine's 16-bit remainders" in on_npu(load_remainders, tmp_path)[0]


def after_new_weights(job):
    run = fresh(job)
    run.run(1)
    for param in run.gpt.parameters():
        param.detach().mul_(0.5)
    run.optimizer.reload_model_params()
    return run.run(2), run.weights()


def test_weights_loaded_after_a_step_replace_the_masters():
    ((plain, found, fp16, fp16_found),) = on_npu(
        each, after_new_weights, [PLAIN, aware(), FP16, aware(FP16)]
    )
    assert_same((found, fp16_found), (plain, fp16))


@needs_emulator
def test_each_option_saves_two_bytes_for_each_tensor_and_adds_no_sync():
    jobs = [PLAIN, aware(), aware(**FP16_MOMENTS), aware(BF16_GRADIENTS, **BF16_MOMENTS)]
    (found,) = on_npu(each, footprint, jobs)
    for (resting, above, syncs), expected in zip(found, (18, 16, 12, 10), strict=True):
        assert (
            resting == pytest.approx(expected, abs=0.3) and above < 1 and syncs == syncs_of_a_step()
        )


def refusals():
    jobs = [aware(exp_avg_sq_dtype=torch.uint8), aware(PLAIN.but(dtype=torch.float16))]
    errors = [error_of(fresh, job) for job in jobs]
    errors.append(error_of(without, "optimizer_state", fresh, aware()))
    return *errors, error_of(
        without, "optimizer_swap", without, "optimizer_precision", fresh, aware()
    )


def test_what_cannot_work_is_refused_at_the_start():
    ((fp8, fp16, unsaved, off),) = on_npu(refusals)
    assert "the optimizer_state patch, which is disabled" in unsaved
    assert "--exp-avg-sq-dtype" in fp8 and "choose bf16 or fp16" in fp8
    assert "--accumulate-allreduce-grads-in-fp32" in fp16
    assert "--use-precision-aware-optimizer" in off and "UnsupportedError" in off


def weight_norm(iteration, model):
    from megatron.training.utils import calc_params_l2_norm

    return calc_params_l2_norm(model)


@pytest.mark.slow
def test_pretrain_takes_the_flags_and_logs_the_norm_of_all_weights(tmp_path):
    flags = f"{LLAMA} --bf16 --use-distributed-optimizer --num-experts 2 --moe-grouped-gemm"
    flags += " --overlap-grad-reduce --overlap-param-gather --expert-model-parallel-size 2"
    half = "--exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 --main-grads-dtype bf16"
    plain, found = (
        pretrain(tmp_path, f"{flags} {more}", world=2, after_step=weight_norm)[0]
        for more in ("", f"--use-precision-aware-optimizer {half}")
    )
    for measure, tolerance in ("losses", 2e-3), ("grad_norms", 2e-2), ("observed", 2e-3):
        assert found[measure] == pytest.approx(plain[measure], rel=tolerance)


@pytest.mark.slow
@pytest.mark.megatron(since="0.18")
def test_under_megatron_fsdp_it_trains_and_resumes_exactly(tmp_path):
    flags = f"""{LLAMA} --bf16 --use-megatron-fsdp --ckpt-format fsdp_dtensor --clip-grad 0.1
        --use-distributed-optimizer --data-parallel-sharding-strategy optim_grads_params
        --megatron-fsdp-main-grads-dtype fp32"""
    ours = f"{flags} --use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
    saved = tmp_path / "saved"
    plain, whole, resumed = (
        pretrain(tmp_path, given, world=2)[0]
        for given in (
            flags,
            f"{ours} --save {saved} --save-interval 2",
            f"{ours} --load {saved} --ckpt-step 2",
        )
    )
    for measure, tolerance in ("losses", 2e-3), ("grad_norms", 2e-2):
        assert whole[measure] == pytest.approx(plain[measure], rel=tolerance)
        assert resumed[measure] == whole[measure][2:]
