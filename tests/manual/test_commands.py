"""The manual's `npu-adapter` and `torchrun` commands run as they are written."""

import math
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from tests.manual.pages import PAGES, blocks, shell_blocks
from tests.support.command import npu_adapter
from tests.support.ranks import ROOT, has_npu, npu_env, on_bare_torch, on_npu, training_path

MODEL_FLAGS = """
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --swiglu
    --max-position-embeddings 16 --micro-batch-size 1 --lr 3e-3
    --train-iters 4 --mock-data --tokenizer-type NullTokenizer --vocab-size 63 --num-workers 0
    --log-interval 1 --eval-iters 0 --eval-interval 100
"""
#: How a command begins or what it is, as a pattern, and why it does not run here.
NOT_RUN = {
    r"(pip|git|cd|source|python3.11) .*": "it installs, or prepares a shell",
    r"(make|ci/\w+) .*": "it builds environments, and runs the tests itself",
    r"npu-adapter exec megatron .*": "it needs ms-swift",
    r"npu-adapter (import|export) .*|mapfile .*|.* --save run --save-interval 3 .*": (
        "it needs mcore-bridge and a download; test_hugging_face.py does the same on tiny models"
    ),
    r"npu-adapter exec llamafactory-cli .*": "it needs LlamaFactory and ROLL, from their sources",
    r"npu-adapter exec python -m verl\..*": "it needs verl",
    r"npu-adapter (record .* \.\.\.|compare gpu/ npu/)": "tests/unit/cli/test_record.py runs them",
    r"npu-adapter plan .* bash train.sh": "tests/unit/cli/test_plan_commands.py plans such scripts",
    r".*npu.adapter check": "it needs a card; tests/unit/cli/test_check.py emulates the whole run",
    r".* examples/finetune_smollm2.py": "it downloads a model, as test_smollm2.py does",
}
#: What a block must print beyond its losses, or leave in its folder.
PRINTS = {
    "quickstart.md#2-train": "No fallbacks.",
    "quickstart.md#4-plan-a-full-size-job": "The job fits",
    "quickstart.md#your-own-training-loop": "step  20/20",
}
LEAVES = {
    "performance.md#profiling": "profiles/rank0_*_ascend_pt",
    "quickstart.md#3-save-and-resume": "ckpt/iter_0000020",
}
# test_text.py holds the Chinese README's commands to these.
ENGLISH = [page for page in PAGES if page.name != "README.zh.md"]
BLOCKS = dict(block for page in ENGLISH for block in shell_blocks(page, MODEL_FLAGS=MODEL_FLAGS))


def excuses(command):
    return {pattern for pattern in NOT_RUN if re.fullmatch(pattern, " ".join(command.words))}


def cases():
    for place, commands in BLOCKS.items():
        commands = [command for command in commands if not excuses(command)]
        texts = [" ".join(command.words) for command in commands]
        is_cheap = all(re.match(r"torchrun \S+ 2 .* run .* --train-iters 4 ", t) for t in texts)
        marks = [pytest.mark.slow] * (not is_cheap)
        if any("pretrain_gpt.py" in text for text in texts):
            marks.append(pytest.mark.megatron(since="0.17", until="0.17", training=True))
        if any("emulate" in text.lower() for text in texts) and has_npu():
            marks.append(pytest.mark.skip(reason="the emulator does not start beside torch_npu"))
        if commands:
            yield pytest.param(place, commands, id=place, marks=marks)


def python_here(folder, words):
    """What torchrun starts on each rank."""
    os.chdir(folder)
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__")
        else:
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as stop:
        assert not stop.code


def run(command, folder):
    (program, *words), env = command
    if program == "torchrun":
        option, world, *words = words
        assert option == "--nproc-per-node"
        # A script that is started bare must activate the adapter itself.
        start = on_npu if "run" in words else on_bare_torch
        options = {"init": False, "deterministic": False, "training": "pretrain_gpt.py" in words}
        env = {**env, **npu_env()} if start is on_bare_torch else env
        return start(python_here, folder, words, world=int(world), env=env, **options).output
    assert program == "npu-adapter", f"Run {program} here, or give its reason in NOT_RUN."
    context = {
        "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": str(("pretrain_gpt.py" in words and training_path()) or ""),
        **({} if "--emulate" in words else npu_env()),
    }
    result = npu_adapter(*words, cwd=folder, **context, **env)
    assert result.returncode == 0
    return result.stdout + result.stderr


@pytest.fixture
def folder(tmp_path):
    shutil.copytree(Path(__file__).parent / "scripts", tmp_path, dirs_exist_ok=True)
    for name in ("examples", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "bin").mkdir()
    loopback = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    torchrun, launcher = tmp_path / "bin/torchrun", f'"{sys.executable}" -m torch.distributed.run'
    torchrun.write_text(f'#!/bin/sh\nexec {launcher} {loopback} "$@"\n')
    torchrun.chmod(0o755)
    return tmp_path


def losses_in(output):
    found = re.findall(r"iteration +(\d+)/.*lm loss: (\S+)", output)
    return {int(iteration): float(loss) for iteration, loss in found}


@pytest.mark.parametrize(("place", "commands"), list(cases()))
def test_a_block_runs(place, commands, folder):
    outputs = [run(command, folder) for command in commands]
    for command, output in zip(commands, outputs, strict=True):
        assert "is not supported on an NPU" not in output
        if {"run", "pretrain_gpt.py"} <= set(command.words):
            assert losses_in(output) and all(map(math.isfinite, losses_in(output).values()))
    if place in PRINTS:
        assert PRINTS[place] in outputs[-1]
    if place in LEAVES:
        assert list(folder.glob(LEAVES[place]))
    if "--load" in commands[-1].words:
        whole, resumed = map(losses_in, outputs)
        assert min(resumed) > 10 and (resumed[15], resumed[20]) == (whole[15], whole[20])


def test_every_block_is_of_a_known_kind():
    """A block without a language would escape both this file and test_python.py."""
    kinds = {"python", "sh", "text"}
    assert [b.place for page in PAGES for b in blocks(page) if b.language not in kinds] == []


def test_every_command_runs_or_has_a_reason():
    commands = [command for block in BLOCKS.values() for command in block]
    assert {c.words[0] for c in commands if not excuses(c)} == {"npu-adapter", "torchrun"}
    assert set().union(*map(excuses, commands)) == set(NOT_RUN)
    assert {*PRINTS, *LEAVES} <= {case.id for case in cases()}
