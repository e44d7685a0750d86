"""``npu-adapter compare`` on two training logs."""

import json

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
    "step {0:3}/100  loss {1}  grad norm {2}\n",
]
LOSSES, NORMS = [8.0, 4.0, 2.0, 1.0], [10.0, 5.0, 2.0, 1.0]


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
