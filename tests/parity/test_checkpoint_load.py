"""Reference: stock Megatron, loading the same checkpoint."""

import io
import os

import pytest
import torch

from tests.support.checkpoints import Resumable, assert_same, failure_of, without
from tests.support.errors import error_of
from tests.support.gpt import Job
from tests.support.rank import device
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
    # From 0.19 the common state is read first, from the same files, and meets the gap itself.
    assert f"{file} {fault}" in failure or f"No such file or directory: '{file}'" in failure


def resume_from_a_truncated_checkpoint(folder):
    run = Resumable(Job(batch=1, dtype=torch.bfloat16))
    run.run(1)
    run.save(folder)
    run.run(1)
    file = max(folder.glob("*.distcp"))
    os.truncate(file, file.stat().st_size - 100)
    before = run.state()
    failure = failure_of(run.load, folder)
    after = run.state()
    for found in (before, after):
        # Megatron zeroes what may be padded, even before it plans the read.
        del found["weights"]["embedding.word_embeddings.weight"]
        del found["weights"]["output_layer.weight"]
    assert_same(after, before)
    return failure


def test_in_a_real_run_nothing_is_read_from_a_truncated_checkpoint(tmp_path):
    assert "is truncated" in on_npu(resume_from_a_truncated_checkpoint, tmp_path)[0]
