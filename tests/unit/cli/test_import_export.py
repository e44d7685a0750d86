"""What `import` and `export` refuse at once. Conversions are in tests/frameworks/ms_swift."""

import pytest

from npu_adapter.cli.main import main
from npu_adapter.converting import architecture, folders
from npu_adapter.errors import AdapterError


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("command", "files", "cause"),
    [
        ("import", {}, "Give the folder of a Hugging Face model"),
        ("import", {"config.json": "{"}, "is not valid JSON"),
        ("import", {"config.json": "[]"}, "has no model_type"),
        ("import", {"config.json": '{"model_type": "llama"}'}, "has no model.safetensors"),
        ("import --tp 0", {}, "--tp is 0"),
        ("export", {}, "holds no checkpoint"),
        ("export", {folders.TRACKER: "?"}, "holds no iteration"),
        (
            "export",
            {folders.TRACKER: "2\r\n", "iter_0000002/mp_rank_00/x": ""},
            "older torch format",
        ),
        ("export --like nowhere", {}, "no folder with a config"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, capsys, command, files, cause):
    write(tmp_path / "in", files)
    assert main([*command.split(), str(tmp_path / "in"), str(tmp_path / "out")]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_job_with_other_settings_of_yarn_is_another_model():
    def misfits(kind):
        usual = {"multi_latent_attention": True, "rope_type": kind}
        jobs = usual | {"beta_fast": 1}, usual
        return architecture.differences(*map(architecture.of_arguments, jobs))

    assert misfits("yarn") == ["beta_fast is 1 in the checkpoint and 32 in the config"]
    assert misfits("rope") == []


@pytest.mark.parametrize("mine", ["out", "out/notes.txt", "out/.hidden"])
def test_a_users_files_are_never_overwritten(tmp_path, mine):
    write(tmp_path, {mine: "mine"})
    with (
        pytest.raises(AdapterError, match="not an empty folder"),
        folders.drafted(tmp_path / "out"),
    ):
        pass
    assert (tmp_path / mine).read_text() == "mine"


def test_nor_are_those_that_appear_meanwhile(tmp_path):
    with pytest.raises(AdapterError, match="something else"), folders.drafted(tmp_path) as draft:
        write(draft, {"config.json": "ours"})
        write(tmp_path, {"config.json": "mine"})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_files_arrive_only_once_all_are_written(tmp_path):
    with pytest.raises(KeyboardInterrupt), folders.drafted(tmp_path / "out") as draft:
        write(draft, {"config.json": "half"})
        raise KeyboardInterrupt
    assert not [*tmp_path.iterdir()]
    with folders.drafted(tmp_path) as draft:
        write(draft, {"config.json": "whole"})
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
