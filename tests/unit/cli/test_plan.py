import json
import shlex

import pytest

from npu_adapter.planning import estimate, layouts
from tests.support.command import npu_adapter
from tests.support.pretrain import LLAMA, pretrain
from tests.support.ranks import ROOT, has_npu, training_path

PRETRAIN = """
import pathlib, sys
from tests.support import pretrain, rank
rank._side = "npu"
pretrain.pretrain_here(pathlib.Path(sys.argv[1]), sys.argv[2:])
"""
MODEL = f"""{LLAMA} --bf16 --num-layers 4 --hidden-size 128 --seq-length 64 --train-iters 3
    --max-position-embeddings 64 --global-batch-size 10 --use-distributed-optimizer"""
PIPELINE = "--pipeline-model-parallel-size 2"
LAYOUTS = {
    "tensor, recomputed": """--tensor-model-parallel-size 2 --sequence-parallel
        --recompute-granularity full --recompute-method uniform --recompute-num-layers 1""",
    # Wide enough for the fused operators in the MLP, and too narrow for them after attention.
    "tensor, overlapped": """--tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap
        --hidden-size 256 --ffn-hidden-size 512 --num-layers 1 --global-batch-size 2""",
    "virtual stages": f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1",
    "stages": PIPELINE,
    "context": "--context-parallel-size 2 --cp-comm-type p2p --overlap-grad-reduce",
    # Every token goes to every expert, so the real routes are even too.
    "experts": """--num-experts 4 --moe-router-topk 4 --expert-model-parallel-size 2
        --moe-grouped-gemm --moe-token-dispatcher-type alltoall""",
}


def usage_so_far(iteration, model):
    from npu_adapter import emulator

    used = emulator.usage()
    return used.peak_memory, used.collectives


@pytest.mark.slow
@pytest.mark.skipif(has_npu(), reason="only the emulator counts")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_plan_has_the_peak_and_the_collectives_of_the_real_job(tmp_path, layout):
    flags = shlex.split(f"{MODEL} {LAYOUTS[layout]}")
    real = pretrain(
        tmp_path, flags, after_step=usage_so_far, world=2, deterministic="overlapped" not in layout
    )
    (script := tmp_path / "job.py").write_text(PRETRAIN)
    path = ":".join(str(folder) for folder in (training_path(), ROOT) if folder)
    result = npu_adapter("plan", "--ranks", 2, "--json", script, tmp_path, *flags, PYTHONPATH=path)
    assert len(result.report["ranks"]) == (2 if "stages" in layout else 1)
    for stage in result.report["ranks"]:
        _, (_, before), (peak, after) = real[stage["rank"]]["observed"]
        assert stage["peak_memory_bytes"] == pytest.approx(peak, rel=0.01)
        assert sum(stage["memory_bytes"].values()) == stage["peak_memory_bytes"]
        for kind, traffic in after.items():
            rows = [row for row in stage["collectives"] if row["kind"] == kind]
            planned = [sum(row[figure] for row in rows) for figure in ("calls", "bytes")]
            assert planned == [now - then for now, then in zip(traffic, before[kind], strict=True)]


NARROW_VALUES = """
import torch, torch_npu
query, value = (torch.nn.Parameter(torch.ones(4096, 1, n, device="cuda")) for n in (192, 128))
optimizer = torch.optim.SGD([query, value], 0.1)
while True:
    output = torch_npu.npu_fusion_attention(query, query, value, 1, "SBH")[0]
    assert output.shape == value.shape
    output.sum().backward()
    optimizer.step()
"""


def test_attention_has_the_width_of_its_values_on_every_torch_npu(tmp_path):
    (tmp_path / "job.py").write_text(NARROW_VALUES)
    assert npu_adapter("plan", "--json", "job.py", cwd=tmp_path).report["fits"]


NODES = """
import os, torch, torch.distributed as dist
assert (os.environ["LOCAL_WORLD_SIZE"], torch.cuda.device_count()) == ("16", 16)
assert "910_93" in torch.cuda.get_device_name()
dist.init_process_group("nccl")
weight = torch.nn.Parameter(torch.ones(8, device="cuda"))
optimizer = torch.optim.SGD([weight], 0.1)
while True:
    dist.all_reduce(weight.data)
    optimizer.step()
"""


def test_a_plan_for_a3_runs_on_that_chip_and_its_nodes(tmp_path):
    (tmp_path / "job.py").write_text(NODES)
    result = npu_adapter("plan", "--chip=a3", "--ranks=16", "--json", "job.py", cwd=tmp_path)
    assert [row["between_nodes"] for row in result.report["ranks"][0]["collectives"]] == [False]


def test_a_plan_for_a5_has_its_memory_and_says_that_its_rates_are_announced(tmp_path):
    (tmp_path / "job.py").write_text(
        NODES.replace("910_93", "950").replace('("16", 16)', '("8", 8)')
    )
    result = npu_adapter("plan", "--chip=A5", "--ranks=16", "job.py", cwd=tmp_path)
    assert "fits A5's 144" in result.stdout and "rates are ANNOUNCED" in result.stdout


HUGE = """
import sys, torch
width = int(sys.argv[sys.argv.index("--width") + 1])
layer = torch.nn.Linear(width, width, bias=False, device="cuda")
optimizer = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9)
while True:
    optimizer.zero_grad(set_to_none=False)
    loss = layer(torch.randn(1024, width, device="cuda")).sum()
    assert not loss.isnan()
    if "--ask" in sys.argv and loss > 0:
        break
    loss.backward()
    optimizer.step()
    torch.save(layer.state_dict(), "model.pt")
    print(loss.item())
"""


def test_layouts_larger_than_the_host_are_planned_ranked_and_drawn(tmp_path):
    (tmp_path / "job.py").write_text(HUGE)
    varied = ["--vary", f"width={2**17},{2**15},x,{2**14}", "--vary=--ask=off,on"]
    result = npu_adapter("plan", *varied, "--json", "--plot", "a.png", "job.py", cwd=tmp_path)
    assert result.returncode == 0
    fastest, slower, too_large, *failed = result.report["layouts"]
    assert [plan["fits"] for plan in (fastest, slower, too_large)] == [True, True, False]
    assert slower["step_seconds"] == pytest.approx(4 * fastest["step_seconds"], rel=0.05)
    parts = too_large["ranks"][0]["memory_bytes"]
    assert [parts[part] for part in ("weights", "gradients", "optimizer")] == [2**36] * 3
    errors = json.dumps(failed)
    assert len(failed) == 5 and "job.py:10 reads a count or a condition" in errors
    assert "ValueError" in errors and "stage 1 (rank 0): step 2" in result.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.png", "job.py"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ranks", 10**6, __file__], "from 1 to 16384 ranks"),
        (["missing.py"], "there is no file"),
        (["--vary", "tp", __file__], "names no flag and values"),
        (["--plot", "/no/such/folder.png", __file__], "--plot"),
    ],
)
def test_mistakes(arguments, message):
    result = npu_adapter("plan", *arguments)
    assert result.returncode == 2 and message in result.stderr


def test_a_varied_flag_replaces_the_scripts_own():
    given = ["--a", "1", "--b=2", "--c", "-3"]
    found = layouts.expand(given, ["a=4", "b=off,on,full --d 'x y'"])
    assert [layout.arguments[2:] for layout in found] == [
        ["--a", "4"],
        ["--a", "4", "--b"],
        ["--a", "4", "--b", "full", "--d", "x y"],
    ]
    off, on = layouts.expand(given, ["e=off,on --a 4"])
    assert (off.arguments, on.arguments) == (given, ["--b=2", "--c", "-3", "--e", "--a", "4"])


def test_the_slowest_stage_sets_the_pace_and_virtual_stages_shrink_the_bubble():
    rates = estimate.RATES

    def seconds(**layout):
        stages = [{"counts": [[["work", "cube_seconds"], each, 1]], **layout} for each in (2, 3)]
        return estimate.step_seconds(stages, estimate.CHIPS["A2"], rates)

    assert seconds(micro_batches=10) == 10 * 3 + 2 + 1
    assert seconds(micro_batches=10, virtual_stages=2) == 10 * 3 + 1 + 1
