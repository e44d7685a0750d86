"""Reference: stock Megatron, loading the same checkpoint."""

import io
import os

import pytest
import torch
import torch.distributed as dist

from tests.support.checkpoints import (
    HAS_OWN_WRITER,
    Resumable,
    assert_same,
    failure_of,
    flip_a_bit,
    give_stock_its_old_libraries,
    without,
)
from tests.support.errors import error_of
from tests.support.gpt import Job
from tests.support.rank import device, on_npu_side
from tests.support.ranks import on_npu, on_reference


def state(fill):
    from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor

    weights = {name: torch.full((64,), fill, device=device()) for name in "abcdef"}
    return {
        **{name: ShardedTensor.from_rank_offsets(name, data) for name, data in weights.items()},
        "object": ShardedObject("object", {"scale": torch.tensor([fill])}, (1,), (0,)),
        "common": torch.tensor([fill]),
    }


def save(folder, as_on_a_gpu=False):
    from megatron.core import dist_checkpointing

    if as_on_a_gpu:
        # All that a pickled tensor says of its device is this tag.
        torch.serialization.location_tag = lambda storage: "cuda:3"
    dist_checkpointing.save(state(2.0), str(folder))


def load(folder):
    from megatron.core import dist_checkpointing

    loaded = dist_checkpointing.load(state(0.0), str(folder))
    return {name: loaded[name] for name in state(0.0)}


def test_a_whole_checkpoint_loads_as_in_stock_megatron(tmp_path):
    on_npu(save, tmp_path)
    assert_same(on_npu(load, tmp_path), on_reference(load, tmp_path))


def load_then_use_torch_load(folder):
    loaded = load(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(torch.ones(1), buffer := io.BytesIO())
    return loaded, error_of(torch.load, io.BytesIO(buffer.getvalue()))


def test_objects_from_a_gpu_load_and_off_they_do_not(tmp_path):
    """cuda_calls would send them to the NPU of that number, which is another rank's."""
    on_npu(save, tmp_path, True)
    ((loaded, outside_megatron),) = on_npu(
        without, "cuda_calls", load_then_use_torch_load, tmp_path
    )
    assert loaded["object"]["scale"].item() == loaded["common"].item() == 2
    assert outside_megatron is not None
    (off,) = on_npu(without, "cuda_calls", without, "checkpoint_load", failure_of, load, tmp_path)
    assert "CUDA" in off


def load_damaged(folder):
    from megatron.core import dist_checkpointing

    template = state(0.0)
    weights = [template[name].data for name in "abcdef"]
    failure = failure_of(dist_checkpointing.load, template, str(folder))
    return failure, sum(bool(weight.any()) for weight in weights)


@pytest.mark.parametrize("fault", ["is truncated", "is missing"])
def test_a_damaged_file_is_named_before_anything_is_read(fault, tmp_path):
    on_npu(save, tmp_path)
    file = max(tmp_path.glob("*.distcp"))
    whole = file.stat().st_size
    os.truncate(file, whole - 100)
    ((failure, overwritten),) = on_npu(without, "checkpoint_load", load_damaged, tmp_path)
    assert failure and file.name not in failure and overwritten > 0
    if fault == "is missing":
        file.unlink()
    ((failure, overwritten),) = on_npu(load_damaged, tmp_path)
    assert overwritten == 0
    assert f"{file} {fault}" in failure


def resume_from_a_truncated_checkpoint(folder):
    run = Resumable(Job(batch=1, dtype=torch.bfloat16))
    run.run(1)
    run.save(folder)
    run.run(1)
    file = max(folder.glob("*.distcp"))
    os.truncate(file, file.stat().st_size - 100)
    before = run.state()
    failure = failure_of(run.load, folder)
    assert_same(run.state(), before)
    return failure


def test_in_a_real_run_nothing_is_read_from_a_truncated_checkpoint(tmp_path):
    assert "is truncated" in on_npu(resume_from_a_truncated_checkpoint, tmp_path)[0]


def own_weights(fill):
    """No rank reads what another wrote. Megatron zeroes such a tensor before it reads it."""
    from megatron.core.dist_checkpointing.mapping import ShardedTensor

    data, place = torch.full((2**14,), fill, device=device()), (0, dist.get_rank(), 2)
    weight = ShardedTensor.from_rank_offsets("w", data, place, allow_shape_mismatch=True)
    return {"w": weight, "step": "step" * 500}


def let_stock_save():
    give_stock_its_old_libraries()
    if HAS_OWN_WRITER:
        from megatron.core.dist_checkpointing.strategies import filesystem_async

        # It asks psutil for a figure that is only logged.
        filesystem_async._process_memory = lambda: 0


def save_own_weights(folder):
    from megatron.core import dist_checkpointing

    if not on_npu_side():
        let_stock_save()
    dist_checkpointing.save(own_weights(2.0), str(folder))


def load_own_weights(folder):
    from megatron.core import dist_checkpointing

    template = own_weights(5.0)
    weight = template["w"].data
    return failure_of(dist_checkpointing.load, template, str(folder)), weight.unique().tolist()


def zero_a_block(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 16] = bytes(16)
    file.write_bytes(content)


def cut_in_half(file):
    os.truncate(file, file.stat().st_size // 2)


def damage_each_file(folder, damages):
    found = {}
    # Megatron's writer leaves some files empty.
    for file in sorted(file for file in folder.iterdir() if file.stat().st_size):
        whole = file.read_bytes()
        for damage in damages:
            dist.barrier()
            if dist.get_rank() == 0:
                damage(file)
            dist.barrier()
            found[file, damage.__name__] = load_own_weights(folder)
            dist.barrier()
            if dist.get_rank() == 0:
                file.write_bytes(whole)
        dist.barrier()
    return found, load_own_weights(folder)


@pytest.mark.feature("Damaged checkpoints are refused")
@pytest.mark.parametrize(
    ("writer", "damages"),
    [(on_npu, [flip_a_bit, zero_a_block, cut_in_half]), (on_reference, [cut_in_half])],
    ids=["ours", "stock"],
)
def test_damage_in_any_file_is_named_on_every_rank_and_nothing_changes(writer, damages, tmp_path):
    writer(save_own_weights, tmp_path, world=2)
    for found, repaired in on_npu(damage_each_file, tmp_path, damages, world=2):
        assert {".metadata", "metadata.json"} < {file.name for file, _ in found}
        assert len({file for file, _ in found if file.suffix == ".distcp"}) >= 2
        for (file, damage), (failure, values) in found.items():
            assert str(failure).startswith(f"CheckpointError: {file} "), (damage, failure)
            assert values == [5.0]
        assert repaired == (None, [2.0])


@pytest.mark.slow
def test_a_flipped_bit_in_stocks_checkpoint_is_refused_and_off_it_loads(tmp_path):
    on_reference(save_own_weights, tmp_path, world=2)
    flip_a_bit(max(tmp_path.glob("__1_*"), key=os.path.getsize))
    for failure, _ in on_npu(load_own_weights, tmp_path, world=2):
        assert "is damaged" in failure
    _, (failure, values) = on_npu(without, "checkpoint_load", load_own_weights, tmp_path, world=2)
    assert failure is None and len(values) == 2
