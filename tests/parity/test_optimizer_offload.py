"""Reference: stock Megatron without the offload, and the uninterrupted run."""

import pytest
import torch

from tests.support.checkpoints import BY_BUCKET, OFFLOAD, Resumable, assert_same, without
from tests.support.gpt import Job
from tests.support.optimizers import fresh, wide_state
from tests.support.ranks import RankFailure, on_npu, on_reference

FP32 = Job(batch=2, distributed_optimizer=True)
MIXED = FP32.but(dtype=torch.bfloat16)


class WithAnFp32Parameter(Resumable):
    def distribute(self, module):
        """The last norm's weight, which Float16Module has just narrowed."""
        from megatron.core import distributed

        wrap = distributed.DistributedDataParallel

        def widen_and_wrap(*args):
            norm = module.decoder.final_layernorm.float()
            norm.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
            norm.register_forward_hook(lambda _, __, output: output.to(self.job.dtype))
            return wrap(*args)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(distributed, "DistributedDataParallel", widen_and_wrap)
            return super().distribute(module)


def train(job):
    run = WithAnFp32Parameter(job)
    return run.run(3), run.weights()["decoder.final_layernorm.weight"]


def train_offloaded(job):
    """With the fp32 parameter on the host, and with it on the device."""
    fractions = ({**OFFLOAD, "optimizer_offload_fraction": f} for f in (1.0, 0.01))
    return [on_npu(train, job.but(optimizer=settings), world=2)[0] for settings in fractions]


@pytest.mark.feature("CPU offload with an fp32 parameter")
@pytest.mark.parametrize(("job", "tolerance"), [(FP32, 1e-4), (MIXED, 2e-2)], ids=["fp32", "bf16"])
def test_it_trains_as_without_the_offload(job, tolerance):
    ((expected, expected_norm),) = on_reference(train, job)
    for found, norm in train_offloaded(job):
        for measure in ("losses", "grad_norms"):
            assert found[measure] == pytest.approx(expected[measure], rel=tolerance)
        assert norm.dtype == torch.float32
        # Three steps move a weight by up to 9e-3.
        assert (norm - expected_norm).abs().median() < 3e-4


def go_on_twice(folder):
    run = WithAnFp32Parameter(MIXED.but(optimizer=OFFLOAD))
    run.run(1)
    run.save(folder, BY_BUCKET)
    straight = run.run(2), run.weights()
    run.load(folder, BY_BUCKET)
    return (run.run(2), run.weights()), straight


@pytest.mark.deterministic
def test_it_resumes_exactly(tmp_path):
    assert_same(*on_npu(go_on_twice, tmp_path)[0])


def with_new_weights(job):
    """Megatron's load_checkpoint tells the optimizer only in a job of mixed precision."""
    run = fresh(job, WithAnFp32Parameter)
    losses = []
    for _ in range(2):  # Before the first step, and between two.
        run.gpt.load_state_dict({n: w * 0.5 for n, w in run.weights().items()}, strict=False)
        if job.dtype != torch.float32:
            run.optimizer.reload_model_params()
        losses += run.run(1)["losses"]
    return losses, run.weights()


def each_with_new_weights(jobs):
    return [with_new_weights(job) for job in jobs]


def test_no_step_undoes_a_load():
    offloads = [{**OFFLOAD, "optimizer_offload_fraction": 1.0}, OFFLOAD]
    jobs = [job.but(optimizer=offload) for job in (FP32, MIXED) for offload in offloads]
    (stock,) = on_reference(each_with_new_weights, [FP32, MIXED])
    for rank in on_npu(each_with_new_weights, jobs, world=2):
        for index, (losses, weights) in enumerate(rank):
            assert losses == pytest.approx(stock[index // 2][0], rel=(1e-4, 2e-2)[index // 2])
            for name, expected in stock[index // 2][1].items():
                # A step moves a weight by 3e-3.
                assert (weights[name] - expected).abs().median() < 1e-3, name


def masters_after_a_load(job):
    run = fresh(job, WithAnFp32Parameter)
    run.run(1)
    loaded = {name: weight.float() / 3 for name, weight in run.weights().items()}
    run.gpt.load_state_dict(loaded, strict=False)
    if job.dtype != torch.float32:
        run.optimizer.reload_model_params(state_dict=loaded)
    run.optimizer.state_dict()
    for name, state in wide_state(run).items():
        assert torch.equal(state["param"], loaded[name].flatten()), name


def masters_in_both_precisions():
    for job in FP32, MIXED:
        masters_after_a_load(job.but(optimizer={**OFFLOAD, "optimizer_offload_fraction": 1.0}))


@pytest.mark.megatron(since="0.14")
def test_a_save_right_after_a_load_holds_the_loaded_weights_in_full_precision():
    on_npu(masters_in_both_precisions)


@pytest.mark.megatron(until="0.19")
def test_off_the_optimizer_cannot_be_built():
    with pytest.raises(RankFailure, match="non-leaf"):
        on_npu(without, "optimizer_offload", train, MIXED.but(optimizer=OFFLOAD))


def streams_of_a_step():
    """The emulator shows no race, so this looks at where work is queued and what is waited for."""
    from torch.utils._python_dispatch import TorchDispatchMode

    overlapped = {**OFFLOAD, "overlap_cpu_optimizer_d2h_h2d": True}
    run = Resumable(MIXED.but(optimizer=overlapped, ddp={"grad_reduce_in_fp32": False}))
    run.run(1)
    (offloading,) = (part.optimizer for part in run.optimizer.chained_optimizers)
    main, casts, unawaited = torch.npu.current_stream(), set(), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result, stream = op(*args, **(kwargs or {})), torch.npu.current_stream()
            if op is torch.ops.aten._to_copy.default and result.is_npu and args[0].is_npu:
                casts.add(stream.stream_id)
            if op is torch.ops.aten.copy_.default and result.is_npu and stream != main:
                unawaited.add(stream.stream_id)
            return result

    record, wait = torch.npu.Event.record, torch.npu.Event.wait

    def recording(event, stream):
        event.source = stream.stream_id
        record(event, stream)

    def waiting(event, stream):
        if stream == main:
            unawaited.discard(event.source)
        wait(event, stream)

    torch.npu.Event.record, torch.npu.Event.wait = recording, waiting
    with Watch():
        offloading.step()
    return casts == {main.stream_id}, unawaited


def test_with_overlap_no_stream_reads_what_another_still_writes():
    assert on_npu(streams_of_a_step) == [(True, set())]
