"""Releases from 0.20 have no such writer. There, the one test is that the patch says so.

Reference: stock Megatron's writer, and the state as the save began.
"""

import io
import multiprocessing
import multiprocessing.util
import os
import resource
import signal
import subprocess
import sys
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.checkpoints import (
    HAS_OWN_WRITER,
    RELEASE,
    assert_same,
    async_queue,
    failed_save,
    failure_of,
    train_during_a_save,
    without,
)
from tests.support.rank import device
from tests.support.ranks import RankFailure, on_npu, on_reference


def patch_state():
    import npu_adapter

    return next(s.state for s in npu_adapter.status() if s.name == "checkpoint_preload")


def test_it_applies_where_megatron_has_a_writer():
    assert on_npu(patch_state, init=False) == ["applied" if HAS_OWN_WRITER else "skipped"]


def awkward_tensors():
    grid = torch.arange(24.0).view(4, 6)
    return {
        "device": grid.to(device(), copy=True),
        "device view": grid.to(device(), copy=True)[1:3],
        "transposed": grid.to(device(), torch.bfloat16).t(),
        "odd bytes": torch.tensor([True, False, True], device=device()),
        "float64": torch.tensor([1 + 2**-40], dtype=torch.float64),
        "host": grid.clone(),
        "host view": grid.clone()[2:],
        "parameter": torch.nn.Parameter(grid.to(device(), copy=True)),
    }


def sharded(tensors):
    from megatron.core.dist_checkpointing import ShardedTensor

    rank = dist.get_rank()
    return {k: ShardedTensor.from_rank_offsets(f"{k}{rank}", v) for k, v in tensors.items()}


def begin_save(folder, tensors):
    from megatron.core import dist_checkpointing

    folder.mkdir(exist_ok=True)
    options = {"async_strategy": "mcore"} if RELEASE >= (0, 17) else {}
    return dist_checkpointing.save(
        sharded(tensors), str(folder), async_sharded_save=True, **options
    )


def read(folder):
    from megatron.core import dist_checkpointing

    blank = {k: torch.zeros(v.shape, dtype=v.dtype) for k, v in awkward_tensors().items()}
    return dist_checkpointing.load(sharded(blank), str(folder))


def writer_class():
    from megatron.core.dist_checkpointing.strategies.filesystem_async import FileSystemWriterAsync

    return FileSystemWriterAsync


def preload(non_blocking):
    tensors = {**awkward_tensors(), "scalar": torch.tensor(3), "empty": torch.ones(0, 2)}
    buckets = [("a", "b", ([("blob", io.BytesIO(b"x"))], [*tensors.items()])), ("c", "d", ([], []))]
    staged = writer_class().preload_tensors(buckets, non_blocking)
    shared = {name for name, copy in staged[0][2][1] if copy.numel() and is_in(copy, tensors[name])}
    plain = [(p, k, [(n, b.getvalue()) for n, b in blobs], t) for p, k, (blobs, t) in staged]
    return plain, shared


def is_in(copy, source):
    return copy.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


class Copies(TorchDispatchMode):
    """Counts the floating-point elements that are copied. Collectives copy bytes and flags."""

    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        copies = operator.__name__.split(".")[0] in ("copy_", "clone", "_to_copy")
        if copies and args[0].is_floating_point() and args[0].numel() > 1:
            self.elements += args[0].numel()
        return operator(*args, **(kwargs or {}))


def copies_in_a_save(folder):
    tensors = awkward_tensors()
    # Megatron itself makes a strided tensor contiguous before any writer sees it.
    del tensors["transposed"], tensors["odd bytes"], tensors["float64"]
    with Copies() as copies:
        request = begin_save(folder, tensors)
    staged = [tensor for bucket in request.async_fn_args[1] for _, tensor in bucket[2][1]]
    return {
        "copies of each": copies.elements / sum(t.numel() for t in tensors.values()),
        "devices": {tensor.device.type for tensor in staged},
        "stages again": request.preload_fn is not None,
        "slack": sum(t.untyped_storage().nbytes() - t.nbytes for t in staged),
    }


def hand_over(file_size_limit):
    """What the persistent worker would receive. The snapshot is of several pieces."""
    from npu_adapter.checkpoint.snapshot import SharedSnapshot, snapshot

    tensors = [*awkward_tensors().items(), ("large", torch.arange(5e6))]
    parcel = SharedSnapshot(snapshot([("a", "b", ([], tensors))]))
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_size_limit, -1))
    sent = ForkingPickler.dumps(parcel)
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    assert len(sent) < 2000
    assert_same(ForkingPickler.loads(sent)[0][2][1], tensors)


def change_during_a_save(folder):
    tensors, saves = awkward_tensors(), async_queue()
    request = begin_save(folder, tensors)
    for tensor in tensors.values():
        tensor.detach().zero_()
    saves.schedule_async_request(request)
    saves.close()
    written = read(folder)
    return {k for k, v in awkward_tensors().items() if not torch.equal(written[k], v.cpu())}


def save_through_the_adapters_queue(folder):
    from npu_adapter.checkpoint import AsyncCallsQueue
    from npu_adapter.mcore.saving import async_calls

    assert async_calls.AsyncCallsQueue is AsyncCallsQueue  # The manual of 0.1.0 shows this path.
    saves = AsyncCallsQueue(persistent=False)
    saves.schedule_async_request(begin_save(folder, awkward_tensors()))
    saves.close()
    return read(folder), awkward_tensors()


def priorities_of_a_warmed_up_worker(folder):
    saves = async_queue(persistent=True)
    saves.warmup_persistent_caller(0, "forkserver", cpu_priority=19, io_priority=3)
    (worker,) = multiprocessing.active_children()
    saves.schedule_async_request(begin_save(folder, awkward_tensors()))
    saves.maybe_finalize_async_calls(blocking=True)
    io_class = subprocess.check_output(["ionice", "-p", str(worker.pid)], text=True).strip()
    niceness = os.getpriority(os.PRIO_PROCESS, worker.pid)
    saves.close()
    assert_same(read(folder), awkward_tensors())
    return niceness, io_class


def without_psutil(function, *args):
    sys.modules["psutil"] = None
    module = sys.modules[writer_class().__module__]
    module.HAVE_PSUTIL, module.psutil = False, None
    return function(*args)


def with_psutil(function, *args):
    """Stock Megatron asks it for a figure that is only logged."""
    sys.modules[writer_class().__module__]._process_memory = lambda: 0
    return function(*args)


def save_and_list_children(folder):
    begin_save(folder, awkward_tensors()).execute_sync()
    return read(folder), multiprocessing.active_children()


def overlap_two_saves(folder):
    """The second finishes first, and is the smaller."""
    first = begin_save(folder / "first", awkward_tensors())
    second = begin_save(folder / "second", {"other": torch.ones(1)})
    for request in (second, first):
        request.async_fn(*request.async_fn_args)
    for finalize in (*first.finalize_fns, *second.finalize_fns):
        finalize()
    return read(folder / "first"), awkward_tensors()


def kill_the_last_writer(folder):
    def die(*args, **kwargs):
        os.kill(os.getpid(), signal.SIGKILL)

    request, saves = begin_save(folder, awkward_tensors()), async_queue()
    if dist.get_rank() == dist.get_world_size() - 1:
        writer_class().write_preloaded_data = staticmethod(die)
    saves.schedule_async_request(request)
    saves.close()


def wait_for_dead_writers(folder):
    """Return the saves that are finalised once a writer has died."""
    log = folder / "errors"
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    saves = async_queue()
    saves.schedule_async_request(begin_save(folder / "saved", awkward_tensors()))
    while "in _process_memory" not in log.read_text():
        time.sleep(0.05)
    time.sleep(1)
    return saves.maybe_finalize_async_calls()


def kill_the_persistent_worker(folder, blocking):
    saves = async_queue(persistent=True)
    saves.schedule_async_request(begin_save(folder, awkward_tensors()))
    (worker,) = multiprocessing.active_children()
    worker.kill()

    def wait():
        while not saves.maybe_finalize_async_calls(blocking):
            time.sleep(0.01)

    failure = failure_of(wait)
    saves.close()
    return failure


def end_without_closing(folder):
    saves = async_queue(persistent=True)
    for name in ("first", "second"):
        saves.schedule_async_request(begin_save(folder / name, awkward_tensors()))
    saves.maybe_finalize_async_calls(blocking=True)
    (worker,) = multiprocessing.active_children()
    # What Python runs as it exits, here as after an uncaught exception.
    multiprocessing.util._exit_function()
    return worker.exitcode, read(folder / "second"), awkward_tensors()


def watch_a_killed_ranks_worker(folder):
    request, worker = begin_save(folder, awkward_tensors()), [None]
    if dist.get_rank() == 1:
        saves = async_queue(persistent=True)
        saves.schedule_async_request(request)
        saves.async_calls[0].async_caller.is_current_async_call_done(True, True)
        worker = [multiprocessing.active_children()[0].pid]
    dist.broadcast_object_list(worker, src=1)
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    status = Path(f"/proc/{worker[0]}/status")
    while not failure_of(status.read_text) and "zombie" not in status.read_text():
        time.sleep(0.05)


@pytest.mark.megatron(until="0.19")
class TestTheWriter:
    @pytest.mark.parametrize("non_blocking", [True, False])
    def test_preload_gives_stocks_buckets_and_shares_no_memory(self, non_blocking):
        ((ours, shared),) = on_npu(preload, non_blocking)
        ((stock, shared_by_stock),) = on_reference(preload, non_blocking)
        assert_same(ours, stock)
        assert shared == set() and "host" in shared_by_stock

    def test_a_save_copies_each_tensor_once_and_hands_on_only_host_memory(self, tmp_path):
        assert on_npu(copies_in_a_save, tmp_path)[0] == {
            "copies of each": 1,
            "devices": {"cpu"},
            "stages again": False,
            "slack": 0,
        }

    def test_the_worker_gets_a_handle_or_an_error_that_ends_it(self):
        on_npu(hand_over, -1)
        with pytest.raises(RankFailure, match="could not be handed to its worker"):
            on_npu(hand_over, 2**20)

    def test_changes_after_the_save_began_are_not_written(self, tmp_path):
        assert on_npu(change_during_a_save, tmp_path, world=2) == [set(), set()]

    def test_in_a_real_run_neither_is_the_next_step(self, tmp_path):
        assert_same(*on_npu(train_during_a_save, tmp_path)[0])

    def test_off_they_are(self, tmp_path):
        (changed,) = on_npu(
            without, "checkpoint_preload", with_psutil, change_during_a_save, tmp_path
        )
        assert {"device", "host", "parameter"} <= changed

    def test_the_adapters_queue_takes_megatrons_requests(self, tmp_path):
        assert_same(*on_npu(save_through_the_adapters_queue, tmp_path)[0])

    @pytest.mark.slow
    @pytest.mark.megatron(since="0.17", until="0.19")
    def test_the_worker_starts_ahead_with_its_priorities(self, tmp_path):
        assert on_npu(priorities_of_a_warmed_up_worker, tmp_path) == [(19, "idle")]

    def test_it_needs_no_psutil_and_no_process_for_results(self, tmp_path):
        ((written, children),) = on_npu(without_psutil, save_and_list_children, tmp_path)
        assert children == []
        assert_same(on_reference(read, tmp_path)[0], written)

    def test_overlapping_saves_keep_their_results_apart(self, tmp_path):
        assert_same(*on_npu(overlap_two_saves, tmp_path)[0])

    def test_a_writer_that_dies_fails_the_save(self, tmp_path):
        failed_save("writer died before it had finished", kill_the_last_writer, tmp_path)
        assert not (tmp_path / "metadata.json").exists()

    @pytest.mark.megatron(until="0.16")
    def test_off_the_writers_die_without_psutil_and_the_save_hangs(self, tmp_path):
        call = without_psutil, wait_for_dead_writers, tmp_path
        assert on_npu(without, "checkpoint_preload", *call) == [[]]

    @pytest.mark.parametrize("blocking", [True, False], ids=["waiting", "polling"])
    def test_a_persistent_worker_that_dies_fails_the_save(self, blocking, tmp_path):
        (failure,) = on_npu(kill_the_persistent_worker, tmp_path, blocking)
        assert "writer died before it had finished" in failure

    @pytest.mark.slow
    def test_a_rank_can_exit_without_closing_its_worker(self, tmp_path):
        ((exit_code, written, expected),) = on_npu(end_without_closing, tmp_path)
        assert exit_code in (0, -signal.SIGTERM)
        assert_same(written, expected)

    @pytest.mark.slow
    def test_a_worker_ends_with_its_killed_rank(self, tmp_path):
        with pytest.raises(RankFailure) as failure:
            on_npu(watch_a_killed_ranks_worker, tmp_path, world=2, grace=60)
        assert failure.value.errors == [None, "died by signal 9"]
