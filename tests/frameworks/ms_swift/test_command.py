"""The ``megatron`` command itself, under ``npu-adapter exec``, and what its jobs run on."""

import json
import re

import pytest

from tests.frameworks.ms_swift import jobs
from tests.support.ranks import has_npu

ALARM = re.compile(r"(?im)^.*(mindspeed|apex|transformer.?engine|failed to|not installed).*$")


def test_the_command_trains_and_saves_lora_without_a_false_alarm(training, tmp_path):
    layout = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
    options = {**training("qwen3_moe"), "tuner_type": "lora", "no_save_optim": False, **layout}
    job = jobs.run_command("sft", tmp_path / "job", world=2, **options, attention_backend="flash_2")
    first, _, last = job.logged("loss")
    assert last < first
    assert (job.folder / "checkpoint-3-merged/model.safetensors").is_file()
    assert json.loads((job.folder / "args.json").read_text())["gradient_accumulation_fusion"]
    # The long lines list every option, and Megatron advises on recomputation.
    lines = [line[0] for line in ALARM.finditer(job.output) if len(line[0]) < 2000]
    assert [line for line in lines if "core_attn" not in line] == []


@pytest.mark.skipif(has_npu(), reason="only the emulator counts launches")
def test_the_fused_kernels_run(train):
    launches = train("qwen3_moe", tuner_type="lora", merge_lora=False).launches
    kernels = ["fusion_attention", "rms_norm", "rotary_mul", "swiglu", "grouped_matmul"]
    for kernel in kernels:
        assert [name for name in launches if name.startswith(f"npu_{kernel}")], kernel
