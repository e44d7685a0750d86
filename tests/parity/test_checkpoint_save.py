"""Reference: stock Megatron, loading what a save has left."""

import errno
import os
import pickle
import re
import shutil
import signal

import pytest
import torch
import torch.distributed as dist

from tests.support.checkpoints import (
    async_queue,
    configure,
    failure_of,
    flip_a_bit,
    resume_in_place,
    without,
)
from tests.support.pretrain import PLAIN, pretrain_here
from tests.support.rank import device
from tests.support.ranks import RankFailure, on_npu, on_reference
from tests.support.releases import installed_version, release_of


def state(step):
    from megatron.core.dist_checkpointing.mapping import ShardedTensor

    data = torch.full((256,), float(step), device=device())
    place = 0, dist.get_rank(), dist.get_world_size()
    return {"w": ShardedTensor.from_rank_offsets("w", data, place), "step": step}


def save(step, folder, **options):
    from megatron.core.dist_checkpointing import serialization

    return serialization.save(state(step), str(folder), **options)


def load(folder):
    """The step, and the step that this rank's weights are of."""
    from megatron.core import dist_checkpointing

    loaded = dist_checkpointing.load(state(0), str(folder))
    return loaded["step"], *loaded["w"].unique().tolist()


def save_in_the_background(steps, folder):
    saves = async_queue()
    for request in [save(step, folder, async_sharded_save=True) for step in steps]:
        saves.schedule_async_request(request)
    saves.close()


def full_disk(descriptor):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def death(descriptor):
    os.kill(os.getpid(), signal.SIGKILL)


def fail_to_save_over(folder, fault, asynchronous):
    save(100, folder)
    if dist.get_rank() == 1:
        os.fsync = fault
    if asynchronous:
        save_in_the_background([200], folder)
    else:
        save(200, folder)


def save_again(folder):
    old = load(folder)
    save(300, folder)
    return old, load(folder), sorted(os.listdir(folder))


def save_afresh(folder):
    save(300, folder)
    return sorted(os.listdir(folder))


@pytest.mark.feature("A failed save keeps the checkpoint in its folder")
@pytest.mark.parametrize(
    ("fault", "asynchronous", "cause"),
    [
        (full_disk, False, "No space left"),
        # Up to 0.14, a child process writes a synchronous save too.
        (death, False, "writer died" if release_of(installed_version()) < (0, 15) else "signal 9"),
        (death, True, "writer died"),
    ],
    ids=["full disk", "killed rank", "killed writer"],
)
def test_a_failed_save_leaves_the_old_checkpoint_whole(fault, asynchronous, cause, tmp_path):
    (folder := tmp_path / "used").mkdir()
    with pytest.raises(RankFailure, match=cause):
        on_npu(fail_to_save_over, folder, fault, asynchronous, world=2, grace=5)
    assert on_reference(load, folder, world=2) == [(100, 100)] * 2
    old, new, files = on_npu(save_again, folder, world=2)[0]
    assert (old, new) == ((100, 100), (300, 300))
    assert not [name for name in files if name.startswith(".draft")]


def give_up_on_a_save(folder):
    save(100, folder)
    save(200, folder, async_sharded_save=True)
    return load(folder)


@pytest.mark.megatron(until="0.18")
def test_off_it_leaves_a_mixture(tmp_path):
    assert on_npu(without, "checkpoint_save", give_up_on_a_save, tmp_path) == [(200, 100)]


def overlap_then_replace(used, fresh):
    save_in_the_background([100, 200], used)
    last = load(used)
    dist.barrier()
    if dist.get_rank() == 0:
        # Of a larger job, and of a release whose common.pt would be preferred.
        (used / "__7_0.distcp").touch()
        torch.save({"step": 1}, used / "common.pt")
    save(300, used)
    return last, set(os.listdir(used)), set(save_afresh(fresh))


def test_the_last_save_wins_and_deletes_only_what_it_writes(tmp_path):
    for folder in (used := tmp_path / "used", fresh := tmp_path / "fresh"):
        folder.mkdir()
    for last, files, expected in on_npu(overlap_then_replace, used, fresh, world=2):
        set_aside = {file.parent.name for file in used.glob("replaced-*/common.pt")}
        assert len(set_aside) == ("common.pt" not in expected)
        assert last == (200, 200) and files == {*expected, "__7_0.distcp", *set_aside}
    assert on_reference(load, used, world=2) == [(300, 300)] * 2


def overtake_a_save(folder):
    found = []
    for step in (100, 300):  # Into an empty folder, then over a checkpoint.
        request = save(step, folder, async_sharded_save=True)
        save(step + 100, folder)
        request.execute_sync()
        found.append(load(folder))
    return found


def test_a_save_that_ends_after_a_later_one_is_dropped(tmp_path):
    assert on_npu(overtake_a_save, tmp_path) == [[(200, 200), (400, 400)]]
    assert not list(tmp_path.glob(".draft*"))


def save_to_own_disks(scratch):
    (disk := scratch / f"node{dist.get_rank()}" / "saved").mkdir(parents=True)
    for step in (100, 200):
        save(step, disk)
    return [file.name for file in disk.iterdir()]


def test_each_node_may_have_a_disk_of_its_own(tmp_path):
    for rank, names in enumerate(on_npu(save_to_own_disks, tmp_path, world=2)):
        assert f"__{rank}_0.distcp" in names and not any(".draft" in name for name in names)
    shutil.copytree(tmp_path / "node1/saved", tmp_path / "node0/saved", dirs_exist_ok=True)
    assert on_reference(load, tmp_path / "node0/saved", world=2) == [(200, 200)] * 2


def meet_the_drafts_of_earlier_versions(scratch):
    for name, step in [("moving", 200), ("whole", 100)]:
        (draft := scratch / name / ".saving-0").mkdir(parents=True)
        save(step, draft)
    (scratch / "moving/.saving-0/__0_0.distcp").rename(scratch / "moving/__0_0.distcp")
    shutil.copy(scratch / "moving/.saving-0/metadata.json", scratch / "whole")
    save(300, scratch / "whole")
    return [load(scratch / name) for name in ("moving", "whole", "whole/.saving-0")]


def test_a_draft_that_an_earlier_version_left_is_finished_or_kept(tmp_path):
    (found,) = on_npu(meet_the_drafts_of_earlier_versions, tmp_path)
    assert found == [(200, 200), (300, 300), (100, 100)]


def save_to_a_store():
    from megatron.core import dist_checkpointing

    dist_checkpointing.check_is_distributed_checkpoint = lambda address: True
    return failure_of(save, 100, "msc://profile/checkpoint")


def test_a_checkpoint_in_an_object_store_is_not_overwritten():
    assert "holds a checkpoint. An object store" in on_npu(save_to_a_store)[0]


def mix_two_saves(scratch):
    for step in (100, 200):
        (scratch / str(step)).mkdir(exist_ok=True)
        save(step, scratch / str(step))
    found = {}
    for file in sorted((scratch / "200").iterdir()):
        own, other = file.read_bytes(), (scratch / "100" / file.name).read_bytes()
        if own != other:
            on_first_rank(file.write_bytes, other)
            found[file.name] = failure_of(load, scratch / "200")
            on_first_rank(file.write_bytes, own)
    return found


@pytest.mark.feature("A failed save keeps the checkpoint in its folder")
def test_a_sound_file_of_another_save_is_refused_on_every_rank(tmp_path):
    for found in on_npu(mix_two_saves, tmp_path, world=2):
        assert ".metadata" in found and len(found) >= 3
        for name, failure in found.items():
            assert "of another save" in str(failure) and name in failure


def fail_in_a_thread(folder):
    import threading

    from torch.distributed import checkpoint

    fsync, main = os.fsync, threading.current_thread()
    started = threading.Event()

    def fail_off_the_main_thread(descriptor):
        if threading.current_thread() is not main:
            started.set()
            full_disk(descriptor)
        started.wait(30)
        fsync(descriptor)

    os.fsync = fail_off_the_main_thread
    writer = checkpoint.FileSystemWriter(folder, thread_count=2)
    tensors = {"a": torch.ones(2), "b": torch.ones(2)}
    return failure_of(lambda: checkpoint.save(tensors, storage_writer=writer))


def test_a_thread_of_torchs_writer_that_fails_fails_the_save(tmp_path):
    assert "Only 1 of 2 items were written" in on_npu(fail_in_a_thread, tmp_path)[0]
    assert not (tmp_path / ".metadata").exists()


def on_first_rank(action, *args):
    dist.barrier()
    if dist.get_rank() == 0:
        action(*args)
    dist.barrier()


def spoil_saves_of_pretrain(folder, flags):
    """Return what each load had to say, and whether a weight changed in it."""
    from megatron.training import checkpointing, training

    found, saved = {}, folder / "saved/iter_0000001"

    def spoil(iteration, model, optimizer, scheduler, *args, **kwargs):
        def save():
            checkpointing.save_checkpoint(iteration, model, optimizer, scheduler, *args, **kwargs)

        def load():
            weights = [getattr(p, "_local_tensor", p).detach() for p in model[0].parameters()]
            # Not what any save holds.
            mark = 7 + len(found)
            for weight in weights:
                weight.fill_(mark)
            failure = failure_of(resume_in_place, model, optimizer, scheduler)
            return failure, any((weight != mark).any() for weight in weights)

        save()
        dist.barrier()
        tracker = saved.with_name("latest_checkpointed_iteration.txt")
        if hasattr(checkpointing, "_resolve_load_iteration"):
            tracker = saved.with_name("latest_train_state.pt")
        tracked = tracker.read_bytes()
        names = "*01/*.pt", "__1_0.distcp", ".metadata"
        for file in sorted(file for name in names for file in saved.glob(name)):
            at = position_in_data(file)
            on_first_rank(flip_a_bit, file, at)
            found[str(file)] = load()
            on_first_rank(flip_a_bit, file, at)
        on_first_rank(tracker.write_text, "")
        found[str(tracker)] = load()
        on_first_rank(tracker.write_bytes, tracked)
        files = sorted(str(file.relative_to(saved)) for file in saved.rglob("*"))
        dist.barrier()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(checkpointing, "generate_state_dict", lambda *_, **__: full_disk(0))
            assert "No space left" in failure_of(save)
        checkpointing.get_args().consumed_train_samples = 0
        found["after a failed save"] = load()
        earlier = {file: file.read_bytes() for file in sorted(saved.glob("*01/*.pt"))}
        save()
        assert sorted(str(file.relative_to(saved)) for file in saved.rglob("*")) == files
        for file, other in earlier.items():
            own = file.read_bytes()
            on_first_rank(file.write_bytes, other)
            found[f"{file.name} is of another save"] = load()
            on_first_rank(file.write_bytes, own)
        # As an earlier version left it, and then with a whole checkpoint beside that.
        aside = saved / "previous_checkpoint"
        on_first_rank(saved.rename, folder / "aside")
        on_first_rank(shutil.copytree, folder / "aside", aside)
        found["did not finish"] = load()
        save()
        assert sorted(str(file.relative_to(aside)) for file in aside.rglob("*")) == files
        found["saved again"] = load()
        if "fsdp" not in flags:
            optimizer.param_groups[0]["lr_mult"] = 0.1
            found["parameter groups"] = load()
        raise SystemExit(0)

    training.save_checkpoint = spoil
    paths = ["--save", str(saved.parent), "--load", str(saved.parent), "--save-interval", "1"]
    pretrain_here(folder, [*flags.split(), *paths])
    return found


def position_in_data(file):
    """Past the header and the padding of a record near the middle."""
    content = file.read_bytes()
    start = len(content) // 3
    if file.suffix == ".distcp":  # A weight's, since not every load reads the optimizer's.
        places = pickle.loads(file.with_name(".metadata").read_bytes()).storage_data
        start = min(
            place.offset
            for index, place in places.items()
            if place.relative_path == file.name and re.match(r"model\..*weight$", index.fqn)
        )
    header = content.find(b"/data/", start)
    return None if header < 0 else content.index(b"PK\x07\x08", header) - 1


FSDP = "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params"


@pytest.mark.parametrize(
    "flags",
    [
        f"{PLAIN} --ckpt-format torch --tensor-model-parallel-size 2",
        pytest.param(f"{FSDP} --ckpt-format fsdp_dtensor", marks=pytest.mark.slow),
    ],
    ids=["torch", "fsdp_dtensor"],
)
def test_pretrain_refuses_what_is_damaged_or_half_saved(flags, tmp_path):
    call = spoil_saves_of_pretrain, tmp_path, f"{flags} --use-distributed-optimizer"
    for found in on_npu(*call, world=2, init=False, training=True):
        assert found.pop("saved again") == found.pop("after a failed save") == (None, True)
        assert len(found) == (4 if "fsdp" in flags else 7)
        for cause, (failure, changed) in found.items():
            assert str(failure).startswith("CheckpointError"), cause
            # Of two files that differ, either may be named first.
            assert all(part in failure for part in cause.split(" is ")), cause
            assert not changed


def convert_and_mix_formats(folder):
    """Return the iteration and the tag that load after each of several saves."""
    from megatron.training import async_utils, checkpointing, training

    found, saved = [], folder / "saved"

    def experiment(_, model, optimizer, scheduler, *args, **kwargs):
        def save(iteration, tag, format="torch_dist", asynchronous=False, **options):
            configure(ckpt_format=format, use_dist_ckpt=format != "torch", async_save=asynchronous)
            checkpointing.save_checkpoint(iteration, model, optimizer, scheduler, tag, **options)

        def load():
            configure(async_save=True)
            async_utils.maybe_finalize_async_save(blocking=True)
            found.append(resume_in_place(model, optimizer, scheduler))

        for rank in (0, 1):
            save(1, 10, "torch", tensor_rank=rank)
        assert len(list(saved.glob("iter_0000001/mp_rank_0[01]/model_optim_rng.pt"))) == 2
        for tag, format in [(20, "torch_dist"), (30, "torch")]:
            save(1, tag, format)
            load()
        assert len(list(saved.rglob("model_optim_rng.pt"))) == 3
        save(2, 40, asynchronous=True)
        save(3, 50)
        load()
        # Megatron removes older ones as a save begins, and takes any folder for a checkpoint.
        (saved / "iter_0000004").mkdir()
        checkpointing.cleanup_old_non_persistent_checkpoint(str(saved))
        assert not (saved / "iter_0000002").exists()
        load()
        raise SystemExit(0)

    training.save_checkpoint = experiment
    paths = ["--save", str(saved), "--load", str(saved), "--save-interval", "1"]
    pretrain_here(folder, [*PLAIN.split(), "--num-layers", "1", *paths])
    return found


def test_shards_add_up_and_the_last_save_wins_in_any_format(tmp_path):
    (found,) = on_npu(convert_and_mix_formats, tmp_path, init=False, training=True)
    assert found == [(1, 20), (1, 30), (3, 50), (3, 50)]
