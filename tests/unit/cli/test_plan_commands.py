"""A plan finds the job in a launch script, and nothing that follows the launcher runs."""

import os
import shlex
import shutil
import sys
import tempfile

import pytest

from npu_adapter.errors import AdapterError
from npu_adapter.planning import command, layouts
from tests.support.command import npu_adapter

BIN = shlex.quote(os.path.dirname(sys.executable))
NODES = "--nnodes 4 --node_rank 3 --master_addr 127.0.0.1 --nproc_per_node=2"
JOB = "job.py --width 8 'two words'"
LINES = {
    "torchrun": f"torchrun {NODES} {JOB} 2>&1 | tee -i old.log",
    "launch": f"python -u -W ignore -m torch.distributed.launch --use_env {NODES} {JOB}",
    "abbreviated": f"exec python3 -mtorch.distributed.run --standalone -r 3 --nproc 8 -- {JOB}",
    "paths replaced": f"export PYTHONPATH=/no PATH={BIN}:/usr/bin:/bin\ntorchrun {NODES} {JOB}",
    "full path": f"export PYTHONPATH=/nowhere\n{BIN}/torchrun {NODES} {JOB}",
    "for one command": f"PYTHONPATH=/nowhere env A=1 torchrun {NODES} {JOB}",
    "in a function": f"f() {{ PYTHONPATH=; {BIN}/torchrun {NODES} {JOB}; }}\nuntil f; do :; done",
    "background": f"(sleep 0.3; nohup torchrun {NODES} {JOB} >/dev/null 2>&1) &\nexit",
    "inner script": f'echo "torchrun {NODES} {JOB}" | tee inner.sh\nsh inner.sh',
    "slurm": f"srun -N 4 --label torchrun {NODES} {JOB}",
    "without python": f"torchrun {NODES} --no-python python {JOB}",
    "under run": f"torchrun {NODES} -m npu_adapter run {JOB}",
    "under exec": f"{BIN}/python -m npu_adapter exec torchrun {NODES} {JOB}",
}


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Follows a script in a folder of its own. The process gets its own settings back."""
    (work := tmp_path / "a folder").mkdir()
    (work / "job.py").write_text("raise SystemExit('the job ran')")
    (work / "old.log").write_text("an earlier run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {**os.environ})
    monkeypatch.setattr(sys, "path", [*sys.path])

    def enter(lines):
        start = "set -eu\ncd 'a folder'\nexport ANSWER=$(python -c 'print(6 * 7)')"
        (tmp_path / "train.sh").write_text(f"{start}\n{lines}\ntouch afterwards\n")
        return command.enter(["bash", "train.sh"])

    return enter


@pytest.mark.parametrize("line", LINES)
def test_the_job_is_found_however_it_is_launched(enter, tmp_path, line):
    job = enter(LINES[line])
    assert job[:4] == ("job.py", ["--width", "8", "two words"], False, 8)
    assert os.getcwd() == str(tmp_path / "a folder") and os.environ["ANSWER"] == "42"
    assert (tmp_path / "a folder/old.log").read_text() == "an earlier run"
    assert not os.path.exists("afterwards")
    assert not [value for value in os.environ.values() if "npu-adapter-" in value]


RUN = f"torchrun {NODES} {JOB}"
LOGGING = {
    "both streams": f"{RUN} > old.log 2>&1",
    "computed name": f'nohup {RUN} &> "$(echo old).log" &\nwait',
    "errors": f'line="{RUN} 2> old.log"\neval $line',
    "filtered": f"{RUN} | grep -v warning > old.log",
    "tee by its path": f"{RUN} | {shutil.which('tee')} old.log",
    "a block": f"{{ echo starting; sleep 0.2; {RUN}; }} | tee old.log",
    "the whole script": f"exec > old.log\nseq 100\n{RUN}",
    "after a heading": f"date > old.log\n{RUN} >> old.log",
    "another shell": f'export LD_PRELOAD=libm.so.6\nsh -c "{RUN} > old.log"',
    "through a link": f"ln -s old.log latest\n{RUN} > latest",
}


@pytest.mark.parametrize("line", LOGGING)
def test_the_log_of_an_earlier_run_stays_and_the_scripts_other_files_are_written(
    enter, tmp_path, monkeypatch, line
):
    log, config = tmp_path / "a folder/old.log", tmp_path / "a folder/config"
    monkeypatch.setattr(tempfile, "tempdir", str(log.parent))
    config.write_text("the old settings")
    os.utime(log, (0, 0))
    assert enter(f"echo new > config\nexec 5< config\n{LOGGING[line]}").program == "job.py"
    assert (log.read_text(), log.stat().st_mtime) == ("an earlier run", 0)
    assert config.read_text() == "new\n"
    assert os.environ.get("LD_PRELOAD") == ("libm.so.6" if line == "another shell" else None)


def test_the_log_of_a_run_that_goes_on_stays_whole(enter, tmp_path):
    log = tmp_path / "a folder/old.log"
    enter(f"exec 7<> old.log\ncat <&7\nexec > old.log\necho hi\nprintf ' goes on' >&7\n{RUN}")
    assert log.read_text() == "an earlier run goes on"


def test_a_plan_that_is_terminated_puts_the_log_back(enter, tmp_path):
    with pytest.raises(SystemExit):
        enter(f"exec > old.log\nkill -TERM {os.getpid()}\nsleep 60")
    assert (tmp_path / "a folder/old.log").read_text() == "an earlier run"


def test_a_line_that_fails_keeps_the_log_and_shows_its_error(enter, tmp_path, capfd):
    with pytest.raises(AdapterError, match="its output is above"):
        enter("no_such_launcher job.py > old.log 2>&1")
    assert "no_such_launcher" in capfd.readouterr().err
    assert (tmp_path / "a folder/old.log").read_text() == "an earlier run"


def test_a_rank_without_a_launcher_a_module_and_unfilled_paths(enter):
    job = enter("python job.py --train-iters 5 --load your model ckpt path --bf16")
    assert job.arguments == ["--train-iters", "5", "--load", "your_model_ckpt_path", "--bf16"]
    os.chdir("..")
    assert enter("python -m torch.distributed.launch job.py").arguments == ["--local-rank=0"]
    os.chdir("..")
    assert enter("torchrun --nproc-per-node gpu -m my.job -m")[:4] == ("my.job", ["-m"], True, 0)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("exit 3", "ended with status 3 before it started a job"),
        ("sbatch --version", "starts its job through sbatch"),
        ("torchrun missing.py", "has no such file"),
    ],
)
def test_a_script_that_reaches_no_job(enter, lines, message):
    with pytest.raises(AdapterError, match=message):
        enter(lines)


@pytest.mark.slow
def test_a_launcher_that_escapes_does_not_start(enter, capfd):
    with pytest.raises(AdapterError, match="before it started a job"):
        enter(f"{BIN}/python -I -m torch.distributed.run --master-addr 127.0.0.1 job.py")
    assert "could not take over from this launcher" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["my train.sh", "train"])
def test_a_shell_script_is_not_run_unasked(tmp_path, name):
    (tmp_path / name).write_text("#!/usr/bin/env bash\ntouch ran\n")
    result = npu_adapter("plan", "--ranks", 64, name, "7b", cwd=tmp_path)
    assert result.returncode == 2 and not (tmp_path / "ran").exists()
    assert f"npu-adapter plan --ranks 64 bash {shlex.quote(name)} 7b" in result.stderr


MODULE = """
import os, torch, torch.distributed as dist
dist.init_process_group("nccl")
assert dist.get_world_size() == 16
weight = torch.nn.Parameter(torch.ones(int(os.environ["WIDTH"]), device="cuda"))
optimizer = torch.optim.SGD([weight], 0.1)
while True:
    dist.all_reduce(weight.data)
    optimizer.step()
"""
SCRIPT = """
export WIDTH=4096 HCCL_BUFFSIZE=3 PYTHONPATH=../source
echo starting; mkdir run; cd run
torchrun --nnodes 2 --nproc-per-node 8 -m my_job > ../log 2>&1
"""


def test_the_plan_has_the_scripts_ranks_variables_and_path(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/my_job.py").write_text(MODULE)
    (tmp_path / "train.sh").write_text(SCRIPT)
    (tmp_path / "log").write_text("an earlier run")
    result = npu_adapter("plan", "--json", "bash", "train.sh", cwd=tmp_path)
    (stage,) = result.report["ranks"]
    assert stage["memory_bytes"]["weights"] == 4 * 4096
    assert stage["hccl_buffer_bytes"] == 2 * 3 * 2**20
    assert "commands before that do run" in result.stderr
    assert (tmp_path / "log").read_text() == "an earlier run"


def test_a_varied_flag_is_spelled_as_the_jobs_are():
    (layout,) = layouts.expand(["--lora_rank", "8", "--max_length", "9"], ["lora-rank=4"])
    assert layout.arguments == ["--max_length", "9", "--lora_rank", "4"]
