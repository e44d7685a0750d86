"""A save is killed at each of its file operations, and one whole checkpoint loads every time."""

import os
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.support.checkpoints import async_queue, configure, failure_of, members, resume_in_place
from tests.support.kills import killed_at_each_operation
from tests.support.pretrain import LLAMA, PLAIN, pretrain_here
from tests.support.rank import device
from tests.support.ranks import on_npu
from tests.support.releases import installed_version, release_of


def state(tag):
    from megatron.core.dist_checkpointing.mapping import ShardedTensor

    data = torch.full((8,), float(tag), device=device())
    return {"w": ShardedTensor.from_rank_offsets("w", data), "tag": tag}


def kill_direct_saves(scratch, asynchronous):
    from megatron.core import dist_checkpointing

    def save(tag, folder):
        if request := dist_checkpointing.save(
            state(tag), str(folder), async_sharded_save=asynchronous
        ):
            (queue := async_queue()).schedule_async_request(request)
            queue.close()

    def load(folder):
        if not dist_checkpointing.check_is_distributed_checkpoint(str(folder)):
            return ()
        loaded = dist_checkpointing.load(state(0), str(folder))
        return loaded["tag"], *loaded["w"].unique().tolist()

    (live := scratch / "live").mkdir()
    (live / "notes.txt").write_text("the user's")
    outcomes = []
    for tag in (1, 2):
        with killed_at_each_operation(live, scratch / f"states{tag}") as states:
            save(tag, live)
        outcomes.append(Counter(map(load, states)))
        assert all((folder / "notes.txt").exists() for folder in states)
    # A later save, with no load before it, clears away whatever a kill has left.
    with killed_at_each_operation(live, scratch / "states3") as states:
        save(3, live)
    for folder in states[::4]:
        save(4, folder)
        assert load(folder) == (4, 4)
        assert {file.name for file in folder.iterdir()} == {file.name for file in live.iterdir()}
    return outcomes


@pytest.mark.parametrize("asynchronous", [False, True], ids=["synchronous", "asynchronous"])
def test_dist_checkpointing(asynchronous, tmp_path):
    ((first, overwrite),) = on_npu(kill_direct_saves, tmp_path, asynchronous)
    assert set(first) == {(), (1, 1)} and set(overwrite) == {(1, 1), (2, 2)}
    assert min(*first.values(), *overwrite.values()) > 5


def overtaken_inside_a_rename(folder):
    """The kernel looks up a rename's folders, and may then run another rank's whole recovery."""
    from npu_adapter.mcore.saving import drafts

    (folder / "shard").write_text("old")
    draft, rename = drafts.Draft(folder), Path.rename
    (draft.path / "shard").write_text("new")

    def late(source, destination):
        if source != folder / "shard":
            return rename(source, destination)
        Path.rename, looked_up = rename, os.open(destination.parent, os.O_RDONLY)
        with mock.patch("shutil.rmtree"):  # It has yet to clear up.
            drafts.recover(folder)
        return os.rename(source, destination.name, dst_dir_fd=looked_up)

    Path.rename = late
    draft.commit()
    return Path.rename is rename, {file.name: file.read_text() for file in folder.iterdir()}


def test_two_processes_may_carry_on_at_once(tmp_path):
    assert on_npu(overtaken_inside_a_rename, tmp_path) == [(True, {"shard": "new"})]


def tensors_of(model, optimizer):
    """Each weight and each first moment that this rank holds."""
    moments = [s["exp_avg"] for m in members(optimizer) for s in m.optimizer.state.values()]
    masters = [p for group in optimizer.param_groups for p in group["params"]]
    local = (getattr(t, "_local_tensor", t) for t in (*model[0].parameters(), *masters, *moments))
    return [tensor.detach() for tensor in local if tensor.numel()]


def kill_saves_of_pretrain(scratch, flags, saves):
    from megatron.training import async_utils, checkpointing, training

    live, outcomes = scratch / "live", []

    def on_first_rank(action, *args):
        dist.barrier()
        if dist.get_rank() == 0:
            action(*args)
        dist.barrier()

    def experiment(_, model, optimizer, scheduler, *args, **kwargs):
        def fill(tag):
            for tensor in tensors_of(model, optimizer):
                tensor.fill_(tag)

        def load(folder):
            on_first_rank(folder.rename, live)
            fill(0)
            result = []
            failure = failure_of(
                lambda: result.extend(resume_in_place(model, optimizer, scheduler))
            )
            on_first_rank(live.rename, folder)
            values = torch.cat([t.flatten().cpu() for t in tensors_of(model, optimizer)]).unique()
            return failure or (*result, *values.tolist())

        on_first_rank(lambda: live.mkdir(exist_ok=True))
        for tag, (iteration, asynchronous) in enumerate(saves, 1):
            fill(tag)
            configure(async_save=asynchronous)
            with killed_at_each_operation(live, scratch / f"states{tag}") as states:
                checkpointing.save_checkpoint(iteration, model, optimizer, scheduler, tag)
                async_utils.maybe_finalize_async_save(blocking=True)
            on_first_rank(live.rename, scratch / "aside")
            outcomes.append(Counter(map(load, states)))
            on_first_rank((scratch / "aside").rename, live)
        raise SystemExit(0)

    training.save_checkpoint = experiment
    paths = ["--save", str(live), "--load", str(live), "--save-interval", "1"]
    pretrain_here(scratch, [*flags.split(), "--num-layers", "1", *paths])
    return outcomes


#: Iteration, and whether the save is asynchronous: each a first save, then an overwrite.
SYNCHRONOUS = [(1, False), (1, False)]
BOTH = [(1, False), (1, False), (2, True), (2, True)]
DISTRIBUTED = "--use-distributed-optimizer"
FSDP2 = f"{LLAMA} --use-torch-fsdp2 --no-gradient-accumulation-fusion"
FSDP = f"{DISTRIBUTED} --use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("format", "flags", "world", "saves"),
    [
        ("torch", f"{PLAIN} {DISTRIBUTED} --tensor-model-parallel-size 2", 2, SYNCHRONOUS),
        slow("torch_dist", f"{PLAIN} {DISTRIBUTED}", 1, BOTH),
        slow("torch_dcp", FSDP2, 1, BOTH),
        slow("fsdp_dtensor", FSDP, 1, BOTH),
    ],
    ids=["torch", "torch_dist", "torch_dcp", "fsdp_dtensor"],
)
def test_megatron_training(format, flags, world, saves, tmp_path):
    call = kill_saves_of_pretrain, tmp_path, f"{flags} --ckpt-format {format}", saves
    # Iteration, the count of operations in the common state, and the value of every tensor.
    is_counted = format != "fsdp_dtensor" or release_of(installed_version(training=True)) >= (0, 21)
    whole = [(0, 0, 0), *((at, tag * is_counted, tag) for tag, (at, _) in enumerate(saves, 1))]
    for outcomes in on_npu(*call, world=world, init=False, training=True):
        assert [set(seen) for seen in outcomes] == [
            set(whole[n : n + 2]) for n in range(len(saves))
        ]
        assert all(seen.total() > 10 for seen in outcomes)
