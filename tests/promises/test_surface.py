"""What a release made public is still there. More may be added."""

import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from npu_adapter.patching.catalogue import built_in_patches
from tests.promises import surface
from tests.promises.recorded import RELEASES
from tests.support.fault_tolerance import LACKS_TORCHFT
from tests.support.ranks import ROOT, clean_env

each_release = pytest.mark.parametrize("released", RELEASES.values(), ids=RELEASES)
LISTS = "names config_keywords patches variables entry_points make_targets environments"


@pytest.fixture(scope="module")
def today():
    if LACKS_TORCHFT:
        pytest.skip("the interface includes a subclass of torchft's")
    return surface.read()


@each_release
@pytest.mark.parametrize("kind", LISTS.split())
def test_nothing_is_removed(released, today, kind):
    assert released[kind]
    assert not set(released[kind]) - set(today[kind])


@each_release
def test_each_switch_still_works_alone(released):
    """A patch that another needs cannot be turned off without it. A framework's waits for that."""
    needed = {name for patch in built_in_patches() if not patch.framework for name in patch.needs}
    assert not needed & set(released["patches"])


def accepts_old_calls(old, new):
    positional = [p[0] for p in old if p[1].startswith("positional")]
    if [p[0] for p in new if p[1].startswith("positional")][: len(positional)] != positional:
        return False
    # The names of *args and **kwargs mean nothing to a caller.
    old, new = ({p[1] if p[1].startswith("var") else p[0]: p[1:] for p in s} for s in (old, new))
    for name, (kind, *default) in old.items():
        if name not in new or new[name][0] not in (kind, "positional_or_keyword"):
            return False
        if default and new[name][1:] != default:
            return False
    return all(name in old or name.startswith("var_") or new[name][1:] for name in new)


@each_release
def test_calls_keep_their_arguments_and_defaults(released, today):
    old, new = released["signatures"], today["signatures"]
    assert not {n: (old[n], new[n]) for n in old if not accepts_old_calls(old[n], new[n])}


@pytest.mark.parametrize(
    ("new", "accepted"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, True),
        (lambda a=0, b=1, c=2, **more: 0, True),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
    ],
)
def test_only_additions_count_as_compatible(new, accepted):
    old = surface._parameters(lambda a, b=1, *, c=2: 0)
    assert accepts_old_calls(old, surface._parameters(new)) == accepted


@each_release
@pytest.mark.parametrize("kind", ["command_flags", "megatron_flags"])
def test_flags_keep_their_meaning(released, today, kind):
    assert released[kind]
    for flag, old in released[kind].items():
        new = today[kind][flag]
        kept = ["nargs", "default", *["dest"] * (kind == "megatron_flags")]
        assert [new[key] for key in kept] == [old[key] for key in kept], flag
        assert old["required"] or not new["required"], flag
        if new["choices"]:
            assert old["choices"] and set(old["choices"]) <= set(new["choices"]), flag


@each_release
def test_no_command_needs_a_new_argument(released, today):
    commands = tuple(f[: -len("-h")] for f in released["command_flags"] if f.endswith(" -h"))
    added = {f: new for f, new in today["command_flags"].items() if new["required"]}
    added = set(added) - set(released["command_flags"])
    assert not [f for f in added for c in commands if f.startswith((f"{c}-", f"{c}argument"))]


@each_release
def test_the_variables_are_read_at_import(released):
    # Any text can name a folder.
    for variable in set(released["variables"]) - {"NPU_ADAPTER_CACHE"}:
        command, env = [sys.executable, "-c", "import npu_adapter"], clean_env(**{variable: "?"})
        ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
        assert f"SettingsError: {variable}" in ended.stderr


def test_the_entry_points_load():
    points = {f"{p.group}:{p.name}": p for p in metadata.distribution("npu_adapter").entry_points}
    assert callable(points["console_scripts:npu-adapter"].load())
    assert points["verl.plugins:npu_adapter"].load()


def test_ci_environment_runs_python_with_the_arguments_on_the_release(tmp_path):
    shutil.copytree(ROOT / "ci", tmp_path / "ci")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").symlink_to(sys.executable)
    versions = (ROOT / "ci/environment-releases.txt").read_text().splitlines()
    (version,) = (line for line in versions if line.startswith("0.13."))
    # Marked as built, so that nothing is downloaded.
    built = tmp_path / "envs" / f"megatron-{version}"
    built.mkdir(parents=True)
    (built / ".built-from").write_text(version)
    script = "import sys; print(sys.path[1], sys.argv[1:]); sys.exit(3)"
    ended = subprocess.run(
        [tmp_path / "ci/environment", "0.13", "-c", script, "two words"],
        env=clean_env(ENVS=str(built.parent), PIP_NO_INDEX="1"),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert (ended.returncode, ended.stdout) == (3, f"{built} ['two words']\n"), ended.stderr
