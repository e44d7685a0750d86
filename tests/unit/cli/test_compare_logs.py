"""``npu-adapter compare`` on two training logs."""

import json
import os

import pytest

from npu_adapter.cli.main import main
from npu_adapter.comparing import logs

MEGATRON = (
    " [2026-01-05 10:00:01.5] iteration {0:8}/     100 | consumed samples: 64 | elapsed time per "
    "iteration (ms): 812.3 | learning rate: 1.0E-04 | load_balancing_loss: 1.5E+00 | lm loss: "
    "{1:.6E} | mtp_1 loss: 9.0E+00 | loss scale: 1.0 | grad norm: {2:.3f} | number of nan "
    "iterations:   0 |\n validation loss at iteration {0} | lm loss value: 1.0E+00 |\n"
)
FORMATS = [
    MEGATRON,
    "{{'loss': {1}, 'aux_loss': 3.0, 'grad_norm': {2}, 'iteration': '{0}/100'}}\n",
    '{{"loss": {1}, "grad_norm": {2}, "epoch": 0.1, "global_step/max_steps": "{0}/100"}}\n',
    "\x1b[36m(Runner pid=7)\x1b[0m step:{0} - train/loss:{1} - train/grad_norm:np.float64({2})\n",
    "step {0:3}/100  loss {1}  grad\xa0norm {2}\n",
]
LOSSES, NORMS = [8.0, 4.0, 2.0, 1.0], [10.0, 5.0, 2.0, 1.0]
INF, NAN = float("inf"), float("nan")


def write(path, losses=LOSSES, norms=NORMS, line=MEGATRON, encoding="utf-8"):
    rows = enumerate(zip(losses, norms, strict=True), 1)
    text = "training ...\n" + "".join(line.format(step, *row) for step, row in rows)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    return str(path)


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logs, "draw", lambda *args: None)

    def run(**second):
        status = main(["compare", "--json", write(tmp_path / "a"), write(tmp_path / "b", **second)])
        report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
        assert status == (not report["agree"])
        return report

    return run


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line", FORMATS)
def test_it_reads_the_logs_of_the_frameworks(line, encoding, tmp_path):
    found = logs.read(write(tmp_path / "a log", line=line, encoding=encoding))
    assert found == {"loss": dict(enumerate(LOSSES, 1)), "grad_norm": dict(enumerate(NORMS, 1))}


def test_the_mean_decides_and_the_first_step_over_the_bar_is_told(compare):
    report = compare(losses=[8.0, 4.08, 2.0, 1.0])
    assert report["agree"] and report["first"] is None
    assert report["loss"]["mean_relative_error"] == pytest.approx(0.005)
    assert report["loss"]["first_failing_step"] == 2
    report = compare(losses=[8.0, 4.0, 2.0, 1.02], norms=[10.0, 5.0, 2.1, 1.05])
    assert report["first"] == {"step": 3, "module": "gradient norm", "direction": "backward"}
    assert report["grad_norm"]["mean_relative_error"] == pytest.approx(0.025)


def test_nan_fails_and_a_shorter_log_is_told(compare):
    assert compare(losses=[8.0, float("nan"), 2.0, 1.0])["first"]["step"] == 2
    assert "2 could be compared" in compare(losses=LOSSES[:2], norms=NORMS[:2])["notes"][0]


def test_a_loss_that_megatron_leaves_out_is_nan_unless_the_step_was_skipped(tmp_path):
    line = "iteration {}/9 | loss scale: 1.0 | number of skipped iterations:   {} | number of nan "
    line += "iterations:   {} |\n"
    rows = (1, 1, 0), (2, 0, 0), (3, 1, 1)
    (tmp_path / "log").write_text("".join(line.format(*row) for row in rows))
    assert str(logs.read(str(tmp_path / "log"))["loss"]) == "{2: nan, 3: nan}"


def test_the_actors_norm_and_the_training_loss_are_read_from_a_pipe():
    reader, writer = os.pipe()
    line = b"step:1 - critic/grad_norm:9 - actor/pg_loss:-0.5 - actor/grad_norm:2\n"
    os.write(writer, line + b"step 1: val loss 3\n")
    os.close(writer)
    with open(reader):
        assert logs.read(f"/dev/fd/{reader}") == {"loss": {1: -0.5}, "grad_norm": {1: 2}}


def test_overflows_on_both_sides_count_for_nothing(tmp_path):
    losses = [8.0] * 4
    first = write(tmp_path / "a", losses, [INF, INF, INF, 1])
    second = write(tmp_path / "b", losses, [INF, NAN, INF, 1.02])
    assert logs.compare(first, second)["first"]["step"] == 4
    endless = write(tmp_path / "c", [INF] * 4)
    assert not logs.compare(endless, endless)["agree"]
    assert "very same numbers" in logs.compare(first, first)["notes"][-1]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (dict.fromkeys(range(100), 2), {0: 2, 1: 2}, "only 2 in common"),
        (dict.fromkeys(range(100), 2), dict.fromkeys(range(85, 200), 2), "only 15 in common"),
        ({1: 2, 2: 2}, {1: 2, 2: 2, 3: NAN}, "second log's loss is not finite at step 3"),
        ({1: 0, 2: 0}, {1: 0, 2: 0}, "only zeros"),
    ],
)
def test_too_little_shows_no_agreement(first, second, message, tmp_path, capsys):
    for name, losses in ("a", first), ("b", second):
        (tmp_path / name).write_text("".join(f"step {s} loss {v}\n" for s, v in losses.items()))
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b")]) == 2
    assert message in capsys.readouterr().err


def test_the_start_of_a_long_log_is_enough(tmp_path):
    long, short = (write(tmp_path / str(n), [2] * n, [1] * n) for n in (100, 10))
    assert logs.compare(long, short)["agree"]


def test_the_plot_replaces_no_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "compare.png").write_text("mine")
    sides = write(tmp_path / "_a$^$.log"), write(tmp_path / "b", [8, 4, 3, float("nan")])
    assert main(["compare", *sides]) == 1
    assert "The first step that fails is 3, in the loss" in capsys.readouterr().out
    assert (tmp_path / "compare-2.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "compare.png").read_text() == "mine"


def test_bad_input_is_refused(tmp_path, capsys):
    log = write(tmp_path / "log")
    (tmp_path / "other").write_bytes(b"\x00\xfe no losses")
    (tmp_path / "later").write_text("step 9 loss 1.0")
    for arguments, message in (
        ([tmp_path / "other"], "has no line with a step and a loss"),
        ([tmp_path / "later"], "no step in common"),
        ([tmp_path / "absent"], "there is no"),
        ([tmp_path], "one is a folder"),
        ([log, "--plot", "plot.txt"], "--plot cannot write"),
    ):
        assert main(["compare", log, *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
