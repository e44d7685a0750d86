"""Inspects the environment that ci/package has installed into. Its argument is the source tree."""

import sys
import sysconfig
from importlib import metadata
from pathlib import Path


def files(folder: Path) -> set[Path]:
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in found if "__pycache__" not in path.parts}


def main(source: Path) -> None:
    site = Path(sysconfig.get_path("purelib"))
    project = metadata.distribution("npu_adapter")

    # A top-level patches, or a second torch or Megatron, would show here.
    arrived = {path.name for path in site.iterdir()} - {"borrowed.pth", "__pycache__"}
    record = f"npu_adapter-{project.version}.dist-info"
    assert arrived == {"npu_adapter", "npu_adapter_verl.py", record}, arrived
    # A pin that this machine happens to satisfy would still replace another host's packages.
    always = [line for line in project.requires or () if "extra ==" not in line]
    assert not [line for line in always if line.lower().startswith(("torch", "megatron"))], always

    wanted = files(source / "npu_adapter") | {"patches" / p for p in files(source / "patches")}
    installed = files(site / "npu_adapter")
    assert installed == wanted, installed ^ wanted
    assert Path("py.typed") in installed
    assert (site / record / "licenses/LICENSE").is_file()

    extras = set(project.metadata.get_all("Provides-Extra", []))
    documented = "dev emulator fault-tolerance hugging-face notebooks plot torch-npu"
    assert extras == set(documented.split()), extras
    (plugin,) = project.entry_points.select(group="verl.plugins")
    assert Path(plugin.load().__file__).parent == site
    print(f"{len(installed)} files are installed, and nothing beside them.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
