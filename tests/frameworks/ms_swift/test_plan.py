"""``npu-adapter plan megatron sft``, on a model's folder that holds no weights."""

import json
import shutil
import subprocess

import pytest

from tests.frameworks.ms_swift import inputs, jobs
from tests.support.ranks import TIMEOUT, has_npu

TENSOR = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
JOBS = {
    "lora": ("qwen3", {"tuner_type": "lora", "merge_lora": False, **TENSOR}),
    "full": ("qwen3", {"padding_free": False}),
    "packed stages": ("qwen3", {"pipeline_model_parallel_size": 2, "packing": True}),
}


@pytest.mark.skipif(has_npu(), reason="only the emulator counts")
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("lora", marks=pytest.mark.slow),
        *(pytest.param(n, marks=[pytest.mark.slow, pytest.mark.long]) for n in [*JOBS][1:]),
    ],
)
def test_the_plan_has_the_real_jobs_peak(home, training, train, tmp_path, name):
    kind, options = JOBS[name]
    # Long samples make the peak, in a later step than those that a plan runs.
    rows = [
        inputs.conversation("ring", "rank " * (90 if row // 8 == 4 else 5)) for row in range(48)
    ]
    inputs.write_rows(rows, home / "uneven.jsonl")
    order = {"dataset_shuffle": False, "train_dataloader_shuffle": False}
    options = {**options, **order, "dataset": home / "uneven.jsonl", "max_length": 512}
    options.update(
        train_iters=6, global_batch_size=8, micro_batch_size=1 if "packed" in name else 4
    )
    real = train(kind, world=2, **options)
    given = {**training(kind), **options, "use_hf": True, "output_dir": tmp_path / "out"}
    weights = shutil.ignore_patterns("*.safetensors")
    given["model"] = shutil.copytree(given["model"], tmp_path / "model", ignore=weights)
    line = ["npu-adapter", "plan", "--ranks", "2", "--json", "megatron", "sft", *jobs.flags(given)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=3 * TIMEOUT)
    assert done.returncode == 0, done.stderr[-6000:]
    planned = [stage["peak_memory_bytes"] for stage in json.loads(done.stdout)["ranks"]]
    peaks = [real.peak(0), real.peak(1)]
    print(name, planned, peaks)
    assert planned == pytest.approx(peaks if "stages" in name else [max(peaks)], rel=0.01)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
