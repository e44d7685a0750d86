"""What the tests of 2D tensor parallelism share."""

import collections
import contextlib
import inspect
from unittest import mock

import torch
import torch.distributed as dist

from tests.support.gpt import Job, Trainer, checkpoint_metadata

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
    # 0.12 keeps these, and a later stage would then look for a group that it is not in.
    parallel_state._POSITION_EMBEDDING_GLOBAL_RANKS = []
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


def shards_of(model, values=lambda parameter: parameter):
    """For each checkpoint key: the whole's shape, and this rank's pieces with their offsets."""
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    found = {}
    for entry in model.sharded_state_dict(metadata=checkpoint_metadata()).values():
        if not isinstance(entry, ShardedTensor | ShardedTensorFactory) or entry.data is None:
            continue
        entry.data = values(entry.data).detach().to("cpu", copy=True)
        for shard in entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]:
            data = shard.data.reshape((1,) * shard.prepend_axis_num + shard.data.shape)
            pieces = found.setdefault(shard.key, (shard.global_shape, []))[1]
            pieces.append((shard.global_offset, data))
    return found


def whole_tensors(ranks):
    """Put the ranks' `shards_of` together. Copies of a piece must be equal, bit for bit."""
    wholes = {}
    for shards in ranks:
        for key, (shape, pieces) in shards.items():
            whole = wholes.setdefault(key, torch.full(shape, torch.nan))
            for offset, data in pieces:
                place = whole[tuple(map(lambda o, n: slice(o, o + n), offset, data.shape))]
                assert place.isnan().all() or torch.equal(place, data), f"copies of {key} differ"
                place.copy_(data)
    return wholes
