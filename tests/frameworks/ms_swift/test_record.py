"""The ``megatron`` command under ``npu-adapter record``, in two layouts that pad differently."""

import os
import subprocess

import pytest

from tests.frameworks.ms_swift import jobs
from tests.support.ports import free_port
from tests.support.ranks import TIMEOUT
from tests.support.recording import compared


def record(out, world, tool, **options):
    env = {**os.environ, "NPROC_PER_NODE": str(world), "MASTER_PORT": str(free_port())}
    arguments = jobs.flags({**jobs.OFFLINE, "output_dir": f"{out} output", **options})
    command = ["npu-adapter", "record", "--out", out, *tool, "megatron", "sft", *arguments]
    subprocess.run(["timeout", str(3 * TIMEOUT), *command], env=env, check=True)


@pytest.mark.slow
@pytest.mark.long
def test_two_layouts_agree(training, tmp_path):
    first, second = tmp_path / "stock swift", tmp_path / "swift"
    options = {**training("qwen3_moe"), "tuner_type": "full", "train_iters": 4, "save_steps": 1}
    record(first, 1, ["--steps", "2"], **options, padding_free=False)
    layout = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
    record(second, 2, ["--against", first], **options, **layout)
    assert not list(tmp_path.glob("* output/checkpoint-*"))
    report = compared(first, second)
    assert (report["first"], report["steps"], report["notes"]) == (None, 2, [])
    assert report["stages"]["backward"]["compared"] > 20
