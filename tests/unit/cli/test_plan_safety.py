"""A plan leaves the user's files and the host's memory alone."""

import pytest

from tests.support.command import npu_adapter

WRITES = """
import contextlib, os, pathlib, shutil, sqlite3, subprocess, tempfile
import numpy, safetensors.torch, torch, torch.distributed.checkpoint as dcp
net = torch.nn.Linear(8, 8, device="cuda")
optimizer = torch.optim.SGD(net.parameters(), 0.1)

dcp.save(net.state_dict(), checkpoint_id="out")
safetensors.torch.save_file(net.state_dict(), "out/model.safetensors")
torch.save(net.state_dict(), "draft")
os.replace("draft", "out/model.pt")
numpy.save("out/array.npy", numpy.ones(2))
pathlib.Path("new/deep").mkdir(parents=True)
pathlib.Path("new/deep/note").write_text("mine")
os.rename("new/deep/note", "out/log")
print("more", file=open("out/log", "a"), flush=True)
assert open("out/log").read() == "minemore\\n"
with open("link", "r+") as file:
    assert file.read() == "stored"
    file.write("!")
os.link("out/model.pt", "hard")
open("hard", "w").close()
os.truncate("out/model.pt", 0)
os.chmod("out/model.pt", 0)
shutil.copy("job.py", "out/model.pt")
tempfile.NamedTemporaryFile(dir="out", delete=False).close()
shutil.rmtree("old")
shutil.rmtree("new")
subprocess.run("echo gone > out/log; rm -rf old", shell=True)
with contextlib.suppress(sqlite3.Error):
    sqlite3.connect("runs.db").execute("create table runs (loss)")
while True:
    net(torch.ones(1, 8, device="cuda")).sum().backward()
    optimizer.step()
"""


def test_no_way_of_writing_changes_a_file(tmp_path):
    stored = "__0_0.distcp .metadata model.safetensors model.pt array.npy log linked"
    for name in (*(f"out/{name}" for name in stored.split()), "old/1/weights"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("stored")
    (tmp_path / "link").symlink_to("out/linked")
    (tmp_path / "job.py").write_text(WRITES)

    def files():
        return {p: (p.is_file() and p.read_bytes(), p.stat().st_mode) for p in tmp_path.rglob("*")}

    before = files()
    assert npu_adapter("plan", "job.py", cwd=tmp_path).returncode == 0
    assert files() == before


OPTIMIZERS = """
import sys, torch
net = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096, device="cuda") for _ in range(3)])
count = int(sys.argv[2])
optimizers = [torch.optim.AdamW(list(net.parameters())[i::count]) for i in range(count)]
while True:
    net(torch.randn(65536, 4096, device="cuda")).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
    net.zero_grad()
"""


def test_a_step_has_all_of_the_scripts_optimizers(tmp_path):
    (tmp_path / "job.py").write_text(OPTIMIZERS)
    result = npu_adapter("plan", "--json", "--vary", "count=1,2,3", "job.py", cwd=tmp_path)
    one, *several = sorted(result.report["layouts"], key=lambda plan: plan["choices"]["--count"])
    for plan in several:
        assert plan["step_seconds"] == pytest.approx(one["step_seconds"], rel=0.02)
        for part in ("memory_bytes", "first_step"):
            assert plan["ranks"][0][part] == pytest.approx(one["ranks"][0][part], rel=0.02)


ON_THE_HOST = """
import resource, sys, torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
kind = sys.argv[2]
torch.distributed.init_process_group("nccl")
parallel_state.initialize_model_parallel()
layers = [torch.nn.Linear(8192, 8192, dtype=torch.bfloat16, device="cuda") for _ in range(4)]
net = torch.nn.Sequential(*layers)
net.config = TransformerConfig(
    num_layers=10**5 if kind == "deep" else 1, hidden_size=8, num_attention_heads=1, bf16=True,
    swap_optimizer=kind == "swap",
)
layout = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
model = DistributedDataParallel(net.config, layout, net)
offload = dict(optimizer_cpu_offload=True, optimizer_offload_fraction=1.0,
               use_precision_aware_optimizer=True) if kind == "offload" else {}
config = OptimizerConfig(lr=1e-4, bf16=True, use_distributed_optimizer=True, **offload)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
optimizer = get_megatron_optimizer(config, [model])
while True:
    model(torch.randn(8, 8192, dtype=torch.bfloat16, device="cuda")).sum().backward()
    optimizer.step()
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    assert grown < 2**18, f"{grown} KiB, for 3 GiB of state"
"""


@pytest.mark.slow
def test_state_on_the_host_takes_no_memory_and_a_mistyped_depth_is_refused(tmp_path):
    (tmp_path / "job.py").write_text(ON_THE_HOST)
    varied = ["--vary", "kind=swap,offload,deep"]
    result = npu_adapter("plan", "--json", *varied, "job.py", cwd=tmp_path)
    errors = {plan["choices"]["--kind"]: plan.get("error") for plan in result.report["layouts"]}
    assert "100000 layers" in errors.pop("deep")
    assert errors == {"swap": None, "offload": None}
