"""What the tests of 2D tensor parallelism share."""

import collections
import contextlib
import inspect
from unittest import mock

import torch.distributed as dist

from tests.support.gpt import Job, Trainer

Call = collections.namedtuple("Call", "name group")
COLLECTIVES = [
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
    "all_to_all_single",
    "broadcast",
]


def grid(x, y):
    return {"tp_2d": True, "tp_x": x, "tp_y": y}


def job_2d(x, y, config=None, **changes):
    return Job(tp=x * y, config={**grid(x, y), **(config or {})}, **{"steps": 6, **changes})


def fresh(job, kind=Trainer):
    """A new trainer in a rank that may have had one."""
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    return kind(job)


def train_each(jobs, kind=Trainer):
    return {name: fresh(job, kind).run(job.steps) for name, job in jobs.items()}


@contextlib.contextmanager
def counted_collectives():
    """Gives the list of calls made through torch.distributed, on any device."""
    calls = []

    def counting(name):
        original = getattr(dist, name)

        def call(*args, **kwargs):
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            calls.append(Call(name, given.get("group")))
            return original(*args, **kwargs)

        return call

    with mock.patch.multiple(dist, **{name: counting(name) for name in COLLECTIVES}):
        yield calls
