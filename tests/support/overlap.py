"""Jobs for the overlap patches, which also return every gradient and what the emulator counted."""

from tests.support import specs
from tests.support.rank import on_npu_side


class Trainer(specs.Trainer):
    def __init__(self, job):
        self.gradients = []
        super().__init__(job)

    def forward_backward(self):
        loss = self.run_schedule()
        trained = {name: p for name, p in self.gpt.named_parameters() if p.requires_grad}
        self.gradients.append({name: p.main_grad.cpu().clone() for name, p in trained.items()})
        return loss

    def run_schedule(self):
        if not getattr(self.config, "overlap_moe_expert_parallel_comm", False):
            return super().forward_backward()
        import torch
        from megatron.core.pipeline_parallel import get_forward_backward_func

        def plan(rows, model, return_schedule_plan):
            return model.build_schedule_plan(**self.model_inputs(next(rows))), self.loss

        batches = self.micro_batches()
        reports = get_forward_backward_func()(
            forward_step_func=plan,
            data_iterator=iter(batches),
            model=[self.model],
            num_microbatches=len(batches),
            seq_length=self.job.sequence,
            micro_batch_size=self.job.micro_batch,
            forward_only=False,
        )
        mean = torch.stack([report["loss"] for report in reports]).mean()
        torch.distributed.all_reduce(mean)
        return mean.item() / torch.distributed.get_world_size()


def train_each(jobs, trainer=Trainer):
    """For each job its losses, its gradients at each step, and the usage of its last step."""
    from megatron.core import parallel_state

    results = []
    for job in jobs:
        running = trainer(job)
        losses = [running.train_step()[0] for _ in range(job.steps - 1)]
        emulator = _emulator()
        if emulator:
            emulator.reset_usage()
        losses.append(running.train_step()[0])
        usage = emulator and emulator.usage()
        results.append({"losses": losses, "gradients": running.gradients, "usage": usage})
        parallel_state.destroy_model_parallel()
    return results


def share(usage, *kinds):
    """Of the bytes of these collectives, the share that travels under a matmul."""
    under, whole = (
        sum(table[kind].bytes for kind in kinds if kind in table)
        for table in (usage.overlapped, usage.collectives)
    )
    return under / whole


def assert_same(got, wanted, tolerance):
    """Each gradient at each step, by the norm of its error."""
    for ours, theirs in zip(got["losses"], wanted["losses"], strict=True):
        assert abs(ours - theirs) <= tolerance * theirs
    for ours, theirs in zip(got["gradients"], wanted["gradients"], strict=True):
        assert ours.keys() == theirs.keys()
        for name in theirs:
            assert (ours[name] - theirs[name]).norm() <= tolerance * theirs[name].norm(), name


def _emulator():
    if not on_npu_side():
        return None
    from npu_adapter import emulator

    return emulator if emulator.is_running() else None
