"""Reference: the steps and ranks that the flags name, and stock Megatron without them."""

import json
import multiprocessing
import pickle

import pytest

from npu_adapter.errors import UnsupportedError
from tests.support import arguments
from tests.support.pretrain import LLAMA, PLAIN, pretrain
from tests.support.ranks import on_npu, on_reference
from tests.support.runs import assert_same_run

WINDOW = "--profile --profile-step-start 2 --profile-step-end 4"


def events(folder, rank):
    (path,) = folder.glob(f"rank{rank}_*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json")
    trace = json.loads(path.read_text())
    return [e.get("name", "") for e in (trace["traceEvents"] if isinstance(trace, dict) else trace)]


def steps(names):
    return sorted({int(name[13:]) for name in names if name.startswith("ProfilerStep#")})


@pytest.mark.feature("Profiler and memory snapshot")
def test_the_chosen_steps_of_the_chosen_rank_are_profiled_and_memory_is_saved(tmp_path):
    job = f"{LLAMA} --train-iters 5 --global-batch-size 2"
    flags = f"""
        {job} {WINDOW} --profile-ranks 1 --profile-save-path {tmp_path}/out
        --record-memory-history --memory-snapshot-path {tmp_path}/new/memory.pickle
    """
    _, profiled = pretrain(tmp_path, flags, world=2)
    assert_same_run(profiled, pretrain(tmp_path, f"{PLAIN} {job}", side=on_reference)[0])
    assert len(list((tmp_path / "out").iterdir())) == 1
    names = events(tmp_path / "out", 1)
    assert steps(names) == [2, 3]
    # Two steps of two layers.
    assert names.count("megatron.core.transformer.mlp.forward.linear_fc1") == 4
    (snapshot,) = (tmp_path / "new").glob("memory*.pickle")
    assert sum(s["allocated_size"] for s in pickle.loads(snapshot.read_bytes())["segments"]) > 2**16


@pytest.mark.slow
@pytest.mark.deterministic
def test_pytorchs_flag_starts_the_same_profiler_and_a_job_may_end_inside_the_window(tmp_path):
    flags = f"{LLAMA} --train-iters 3 --global-batch-size 2 --num-experts 2"
    profiled = f"""
        {flags} {WINDOW} --use-pytorch-profiler --tensorboard-dir {tmp_path}/board
        --pytorch-profiler-collect-chakra --profile-record-shapes --profile-level level0
    """
    assert pretrain(tmp_path, profiled) == pretrain(tmp_path, flags)
    assert steps(events(tmp_path / "torch_profile", 0)) == [2]
    assert (tmp_path / "chakra/rank-0.json.gz").stat().st_size > 1000


def refusals():
    import npu_adapter

    def refusal(flags):
        with pytest.raises(UnsupportedError) as caught:
            arguments.validate(flags)
        return str(caught.value)

    faults = [refusal("--profile --profile-step-end 10"), refusal("--profile --profile-ranks 3")]
    npu_adapter.undo("profiler")
    return *faults, refusal("--profile")


def test_a_window_or_ranks_that_hold_nothing_are_refused_and_so_is_the_flag_when_off():
    empty, nobody, off = on_npu(refusals, init=False, training=True)[0]
    assert "--profile-step-end (10) must be above --profile-step-start (10)" in empty
    assert "names none of the 1 ranks" in nobody
    assert "needs the patch profiler" in off


def start_method(iteration, model):
    if iteration == 1:
        multiprocessing.set_start_method("spawn", force=True)
    return multiprocessing.get_start_method()


@pytest.mark.slow
def test_parsing_leaves_the_jobs_start_method(tmp_path):
    flags = f"{LLAMA} {WINDOW} --train-iters 5 --profile-save-path {tmp_path}/out"
    assert pretrain(tmp_path, flags, after_step=start_method)[0]["observed"][-1] == "spawn"
    assert steps(events(tmp_path / "out", 0)) == [2, 3]
