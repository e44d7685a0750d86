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
@pytest.mark.deterministic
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


def long_runs(steps=3000):
    """Adam's last updates with each dtype of state, against those of torch's in fp32."""
    from npu_adapter.mcore.optimizer.sliced_adam import MASTER, SlicedAdam

    generator = torch.Generator().manual_seed(0)
    sizes = torch.logspace(-9, -2, 128)  # Their squares span more than fp16's range.
    settings = {"lr": 1e-4, "betas": (0.99, 0.999), "eps": 1e-12, "weight_decay": 0.0}
    weights = [torch.zeros(4, 128, device=device) for device in ("cpu", "npu", "npu")]
    adams = [torch.optim.AdamW(weights[:1], **settings)]
    for weight, dtype in zip(weights[1:], (torch.bfloat16, torch.float16), strict=True):
        dtypes = {MASTER: torch.float32, "exp_avg": dtype, "exp_avg_sq": dtype}
        adams.append(SlicedAdam([weight], dtypes=dtypes, **settings))
    generators = torch.get_rng_state(), torch.npu.get_rng_state()
    for step in range(steps):
        noise = torch.randn(128, generator=generator)
        shrunk = 1.0 if step < 100 else 0.1
        rows = shrunk * (0.1 + noise), 1 + noise, torch.ones(128), (step % 8 == 0) * (1 + noise)
        for weight, adam in zip(weights, adams, strict=True):
            if step == steps - 200:
                weight.zero_()
            weight.grad = (torch.stack(rows) * sizes).to(weight.device)
            adam.step()
    assert_same((torch.get_rng_state(), torch.npu.get_rng_state()), generators)
    return [(found.cpu() - weights[0], weights[0]) for found in weights[1:]]


@pytest.mark.slow
def test_16_bit_moments_give_the_updates_of_fp32_after_thousands_of_steps():
    (runs,) = on_npu(long_runs, init=False)
    for (error, expected), bound in zip(runs, (0.05, 0.01), strict=True):
        # For each kind of gradient, and each quarter of the sizes.
        errors, moves = (t.view(4, 4, -1).norm(dim=2) for t in (error, expected))
        assert (errors < bound * moves).all()


def decays_and_round_trips():
    from npu_adapter.ops import half_state

    found = []
    for dtype, unsigned in (torch.bfloat16, True), (torch.float16, True), (torch.float16, False):
        start = torch.logspace(-18 if unsigned else -9, -2, 700)
        stored = torch.empty(700, dtype=dtype)
        scales = torch.ones(2) if dtype == torch.float16 else None
        values = start.clone()
        for step in range(1, 501):
            half_state.narrow(values * 0.9998, stored, scales, unsigned=unsigned, step=step)
            values = half_state.widen(stored, scales, unsigned=unsigned)
            half_state.narrow(values.clone(), stored, scales, unsigned=unsigned)
            assert torch.equal(half_state.widen(stored, scales, unsigned=unsigned), values)
        found.append(values / start)
    return found


def test_a_decay_below_the_spacing_is_kept_and_a_checkpoint_changes_no_bit():
    for ratios in on_npu(decays_and_round_trips, init=False)[0]:
        assert ratios.tolist() == pytest.approx([0.9998**500] * 700, rel=0.03)


def in_other_slices():
    """Replicas on two pipeline stages, such as tied embeddings, are cut into different slices."""
    from npu_adapter.mcore.optimizer.sliced_adam import MASTER, SlicedAdam

    found = []
    for others in (1, 100_000):
        weights = [torch.ones(n, dtype=torch.float16, device="npu") for n in (3000, others)]
        dtypes = dict.fromkeys((MASTER, "exp_avg", "exp_avg_sq"), torch.float16)
        adam = SlicedAdam(weights, dtypes=dtypes)
        for step in range(3):
            weights[0].decoupled_grad = torch.logspace(-14, step, 3000).to("npu")
            adam.step()
        found.append(adam.wide_state(weights[0]))
    return found


def test_replicas_stay_equal_whatever_else_their_optimizers_hold():
    assert_same(*on_npu(in_other_slices, init=False)[0])


def after_pruning():
    run = fresh(aware())
    run.run(1)
    weight = run.gpt.decoder.layers[0].mlp.linear_fc2.weight.detach().zero_()
    run.run(1)
    return weight.abs().max().item()


def test_a_weight_that_is_set_to_zero_does_not_become_nan():
    assert on_npu(after_pruning)[0] < 4e-3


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
@pytest.mark.deterministic
def test_it_resumes_exactly(tmp_path):
    on_npu(resume_in_each_format, tmp_path, world=2)


def turn_on_and_off(folder):
    return moves_between(PLAIN, aware(), folder / "a"), moves_between(aware(), PLAIN, folder / "b")


@pytest.mark.deterministic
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


@pytest.mark.deterministic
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
    assert "needs the patch optimizer_state, which is off" in unsaved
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
@pytest.mark.deterministic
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
