"""Records the checkpoints that a commit writes, in tests/stored/releases/COMMIT.

    .venv/bin/python -m tests.stored.record COMMIT

Run it once for each release, and commit the folder. The commit's own code does the writing, in an
environment that borrows this one's packages. A later run records only the cases that were added
since, in a folder of their own. Never record a case again to make a test pass.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from tests.stored import checkpoints
from tests.support.ranks import ROOT, clean_env, on_npu

HERE = Path(__file__).parent


def record(commit):
    from tests.stored.recorded import RELEASES  # The commit's tree may hold none.

    def run(*command, **options):
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout

    name = run("git", "rev-parse", "--short=7", f"{commit}^{{commit}}", cwd=ROOT, text=True).strip()
    earlier = [facts["checkpoints"] for key, facts in RELEASES.items() if key.startswith(name)]
    cases = [case for case in checkpoints.CASES if not any(case in done for done in earlier)]
    if not cases:
        sys.exit(f"Every case is recorded for {name}.")
    folder = HERE / "releases" / (f"{name}-{len(earlier) + 1}" if earlier else name)
    with tempfile.TemporaryDirectory() as scratch:
        tree, venv = Path(scratch), Path(scratch, ".venv")
        run("tar", "-x", "-C", tree, input=run("git", "archive", name, cwd=ROOT))
        (tree / "tests/stored").mkdir(exist_ok=True)
        for source in HERE.glob("*.py"):
            shutil.copy(source, tree / "tests/stored")
        run(sys.executable, "-m", "venv", "--without-pip", venv)
        borrowed = [path for path in sys.path if path.endswith("site-packages")]
        site = sysconfig.get_path("purelib", vars={"base": venv})
        Path(site, "borrowed.pth").write_text("\n".join(borrowed))
        (venv / "megatron-training").symlink_to(Path(sys.prefix, "megatron-training"))
        python, inside = venv / "bin/python", {"cwd": tree, "env": clean_env()}
        offline = "--no-deps", "--no-build-isolation", "--ignore-installed"
        run(python, "-m", "pip", "install", *offline, "--editable", ".", **inside)
        write = "import sys; from tests.stored.record import write; write(*sys.argv[1:])"
        run(python, "-c", write, tree / "recorded", *cases, **inside)
        shutil.copytree(tree / "recorded", folder)


def write(output, *cases):
    """Runs in the tree of the commit."""
    output, saved = Path(output), ROOT / "saved"
    output.mkdir()
    saved.mkdir()
    megatron = {
        kind: on_npu(_megatron, init=False, training=kind == "training")[0]
        for kind in ("core", "training")
    }
    expected = {case: checkpoints.run(case, saved, resume=False) for case in cases}
    (saved / "expected.json").write_text(json.dumps(expected))
    facts = {"megatron": megatron, "checkpoints": list(expected)}
    (output / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")
    _pack(saved, output / "saved.tar.xz")


def _megatron():
    from megatron.core import package_info

    return f"{package_info.MAJOR}.{package_info.MINOR}"


def _pack(folder, archive):
    # A pickled Path is stored part by part, so the tree is known by its name.
    local = [ROOT.name, *(f"{p}/" for p in (Path.home(), sys.base_prefix, tempfile.gettempdir()))]
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            content = path.read_bytes()
            assert not [p for p in local if p.encode() in content], f"{path} holds a path"
            # A bare entry has no owner and no time.
            entry = tarfile.TarInfo(str(path.relative_to(folder)))
            entry.size = len(content)
            with path.open("rb") as file:
                tar.addfile(entry, file)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    record(sys.argv[1])
