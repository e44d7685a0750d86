"""``record`` and ``compare`` as a user runs them, and the records that they refuse."""

import json
import pickle
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from npu_adapter.cli.main import main
from npu_adapter.comparing import files, findings, training
from tests.support.command import npu_adapter
from tests.support.gpt import Job, Trainer
from tests.support.ranks import ROOT, has_npu, on_npu, on_reference
from tests.support.recording import recording

LOOPBACK = "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", *LOOPBACK.split(), "--nproc-per-node=2"]
JOB = "-m", "tests.support.recorded_job"


def train(out=None, **job):
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    if out is None:
        return Trainer(Job(**job)).run(2)
    with recording(out):
        return Trainer(Job(**job)).run(2)


def train_thrice(folder):
    import torch

    settings = {"dtype": torch.bfloat16, "llama": False}
    runs = [train(**settings), train(folder / "one", **settings)]
    return [*runs, train(folder / "two", **settings, dropout=0.5)]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    return folder, on_reference(train_thrice, folder, world=2)[0]


@pytest.fixture
def copy(records, tmp_path):
    return shutil.copytree(records[0] / "one", tmp_path / "a copy")


def test_recording_changes_no_number_but_turns_dropout_off(records):
    plain, recorded, with_dropout = records[1]
    assert plain == recorded == with_dropout


def save_while_recorded(folder):
    import torch
    import torch.distributed.checkpoint as dcp
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing import save

    def files():
        found = (folder / "run").rglob("*")
        return {p: p.read_bytes() for p in found if p.is_file() and p.name != "lock"}

    Trainer(Job(batch=1)).save(folder / "run/megatron")
    dcp.save({"step": torch.zeros(1)}, checkpoint_id=folder / "run/dcp")
    torch.save(0, folder / "run/model.pt")
    before, ends = files(), []
    with recording(folder / "record"):
        parallel_state.destroy_model_parallel()
        trainer = Trainer(Job(batch=1))
        trainer.run(1)
        torch.save(1, folder / "run/model.pt")
        assert pickle.loads(pickle.dumps(torch.ones(1))) == 1
        for saving in (
            lambda: trainer.save(folder / "run/new"),
            lambda: save(trainer.sharded_state(), str(folder / "run/megatron")),
            lambda: dcp.save({"step": torch.ones(1)}, checkpoint_id=folder / "run/dcp"),
        ):
            with pytest.raises(SystemExit) as end:
                saving()
            ends.append(end.value.code)
    return ends, files() == before


def test_a_recorded_loop_leaves_a_real_runs_checkpoints_alone(tmp_path):
    assert on_npu(save_while_recorded, tmp_path) == [([0, 0, 0], True)]
    assert files.Record(tmp_path / "record").steps == 1


def test_two_records_of_one_job_agree(records, capsys):
    assert main(["compare", "--json", str(records[0] / "one"), str(records[0] / "two")]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["agree"], report["first"], report["steps"]) == (True, None, 2)
    assert len(report["stages"]) == 7 and "--against" in report["notes"][0]


def test_a_record_against_its_copy_is_told(records, copy, capsys):
    main(["compare", str(records[0] / "one"), str(copy)])
    assert "the same record" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("first", "second"),
    [([0], [np.nan]), ([0], [0, 1]), ([np.inf], [np.inf]), ([1], []), ([], [1])],
    ids=["NaN for zero", "a later copy", "inf", "not stepped", "only stepped here"],
)
def test_no_gradient_escapes_as_too_small_or_absent(first, second):
    def step(copies):
        rows = [("head.weight", 0, 1), *(("norm.weight", *each) for each in enumerate(copies))]
        pieces = [[name, [4096], str(copy), "", 4096] for name, copy, _ in rows]
        sketches = np.array([[value, value**2] for *_, value in rows], float)
        field = files.Field(np.arange(len(rows)), sketches)
        return SimpleNamespace(facts=[{"gradients": pieces}], field=lambda name: field)

    limits = findings.LIMITS["bfloat16"]
    found = training.gradients(step(first), step(second), limits, findings.Tally())
    assert [finding.parameter for finding in found] == ["norm.weight"]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def with_a_pickle(folder, is_an_array):
    """Its checksums are right, so only the reader stands between it and its code."""
    step, code = folder / "rank0.step1.npz", Touches(folder / "touched")
    if is_an_array:
        np.savez(step, index=np.array([code], dtype=object))
    else:
        step.write_bytes(pickle.dumps(code))
    manifest = json.loads((folder / "rank0.json").read_text())
    manifest["content"]["steps"][0] = files._digest_of(step)
    manifest["sha256"] = files._seal(manifest["content"])
    (folder / "rank0.json").write_text(json.dumps(manifest))


DAMAGE = {
    "a bit": (lambda f: flip_a_bit(f / "rank1.step2.npz"), "rank1.step2.npz is damaged"),
    "cut short": (lambda f: (f / "rank0.step1.npz").write_bytes(b"PK"), "is damaged"),
    "a step": (lambda f: (f / "rank0.step2.npz").unlink(), "it is missing"),
    "a node": (lambda f: (f / "rank1.json").unlink(), "lacks rank 1 of 2"),
    "a setting": (lambda f: edit(f / "rank0.json", "LayerNorm", "RMSNorm"), "checksum"),
    "no JSON": (lambda f: (f / "rank0.json").write_bytes(b"\xff{"), "rank0.json is damaged"),
    "foreign": (lambda f: (f / "rank0.json").write_text("[1]"), "was not written by"),
    "newer": (lambda f: edit(f / "rank0.json", '"version": 1', '"version": 2'), "has format 2"),
    "empty": (lambda f: [path.unlink() for path in f.iterdir()], "holds no record"),
    "pickle": (lambda f: with_a_pickle(f, False), "plain arrays"),
    "object array": (lambda f: with_a_pickle(f, True), "plain arrays"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_or_foreign_record_is_refused(name, records, copy, capsys):
    damage, message = DAMAGE[name]
    damage(copy)
    assert main(["compare", str(records[0] / "one"), str(copy)]) == 2
    assert message in capsys.readouterr().err and not (copy / "touched").exists()


def test_the_files_of_two_jobs_are_refused(records, copy, capsys):
    for path in (records[0] / "two").glob("rank1.*"):
        shutil.copy(path, copy)
    assert main(["compare", str(copy), str(copy)]) == 2
    assert "several jobs" in capsys.readouterr().err


def test_a_manifest_may_gain_a_bom_and_crlf(records, copy):
    text = (copy / "rank0.json").read_text().replace("\n", "\r\n")
    (copy / "rank0.json").write_bytes(text.encode("utf-8-sig"))
    assert main(["compare", str(records[0] / "one"), str(copy)]) == 0


def test_record_refuses_before_it_starts_the_job(copy, tmp_path, capsys):
    started, out = tmp_path / "started", tmp_path / "out"
    kept = sorted(copy.iterdir())
    flip_a_bit(copy / "rank0.step1.npz")
    for options, message in (
        (["--out", copy], "is not empty"),
        (["--out", copy / "rank0.json"], "cannot make the folder"),
        (["--out", out, "--against", copy], "is damaged"),
        (["--out", out, "--against", tmp_path / "absent"], "is not a folder"),
        (["--out", out, "--steps", "0"], "at least one step"),
    ):
        assert main(["record", *map(str, options), "touch", str(started)]) == 2
        assert message in capsys.readouterr().err
    assert not started.exists() and not out.exists() and sorted(copy.iterdir()) == kept


def test_the_status_of_a_command_that_records_nothing(tmp_path, capsys):
    record = ["record", "--out", str(tmp_path)]
    assert main([*record, "true"]) == 2 and "nothing was recorded" in capsys.readouterr().err
    assert main([*record, "sh", "-c", "exit 7"]) == 7
    assert main([*record, "sh", "-c", "kill -TERM $$"]) == 143
    assert main([*record, "no-such-command"]) == 127


@pytest.mark.slow
@pytest.mark.skipif(has_npu(), reason="the emulator does not start beside torch_npu")
def test_the_three_commands(tmp_path):
    """Stock Megatron on one process, and then two pipeline stages under torchrun."""
    stock, ours = tmp_path / "stock side", tmp_path / "npu"
    first = npu_adapter("record", "--out", stock, sys.executable, *JOB, "{}", cwd=ROOT)
    assert first.returncode == 0 and "step 3 loss" in first.stdout and "step 4" not in first.stdout
    job = json.dumps({"pp": 2, "spec": "te", "micro_batch": 2})
    options = "--out", ours, "--against", stock, "--emulate"
    assert npu_adapter("record", *options, *TORCHRUN, *JOB, job, cwd=ROOT).returncode == 0
    result = npu_adapter("compare", stock, ours)
    assert result.returncode == 0 and "The jobs agree over 3 steps" in result.stdout
    assert "emulated npu, TP=1 PP=2" in result.stdout and "Note" not in result.stdout
    again = npu_adapter("record", "--out", tmp_path / "third", "--against", ours, "true")
    assert again.returncode == 2 and "was itself recorded" in again.stderr
