"""Jobs for the optimizers that keep their state in 16 bits or on the host."""

import torch

from tests.support.checkpoints import Resumable, assert_same, carry_on, members
from tests.support.gpt import Job
from tests.support.kernels import unguarded

PLAIN = Job(batch=2, dtype=torch.bfloat16, distributed_optimizer=True)


def aware(job=PLAIN, **settings):
    return job.but(optimizer={**job.optimizer, "use_precision_aware_optimizer": True, **settings})


def swapping(job=PLAIN, **settings):
    return job.but(config={**job.config, "swap_optimizer": True, **settings})


def fresh(job, trainer=Resumable):
    """Another job in the same ranks."""
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    return trainer(job)


def wide_state(run):
    """This rank's masters and moments, as a checkpoint gets them."""
    names = {param: name for name, param in run.gpt.named_parameters()}
    return {
        names[param]: {k: v.detach().to("cpu", copy=True) for k, v in shard.items() if k != "step"}
        for member in members(run.optimizer)
        for param in member.model_param_group_index_map
        for shard in [member._get_main_param_and_optimizer_states(param)]
    }


def trained(job, steps=3, trainer=Resumable):
    run = fresh(job, trainer)
    return {**run.run(steps), "state": wide_state(run), "weights": run.weights()}


def resumes_exactly(job, folder, sharding):
    run = fresh(job)
    run.run(2)
    run.save(folder, sharding)
    straight = wide_state(run), run.run(2), wide_state(run), run.weights()
    run = fresh(job)
    run.load(folder, sharding)
    assert_same((wide_state(run), run.run(2), wide_state(run), run.weights()), straight)


def moves_between(saving, loading, folder):
    """Return what each job does after the checkpoint of the first."""
    run = fresh(saving)
    run.run(2)
    run.save(folder)
    straight = carry_on(run, 2)
    run = fresh(loading)
    run.load(folder)
    return straight["losses"], carry_on(run, 2)["losses"]


@unguarded
def footprint(job):
    """Bytes for each parameter at rest and above that in the optimizer's step, and its syncs."""
    import gc

    from npu_adapter import emulator

    fresh(job).run(1)  # Fills the caches of attention.
    gc.collect()
    emulator.reset_usage()
    before = emulator.usage().peak_memory
    run = fresh(job.but(vocabulary=4096))
    run.run(1)
    run.forward_backward()
    emulator.reset_usage()
    resting = emulator.usage().peak_memory
    run.optimizer.step()
    used, count = emulator.usage(), sum(p.numel() for p in run.gpt.parameters())
    return (resting - before) / count, (used.peak_memory - resting) / count, used.syncs.total()
