"""Builds stand-ins for CANN's libraries in the given folder, for the installed torch_npu wheel."""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

WHEEL_LIBRARIES = ["_C.*.so", "lib/libtorch_npu.so", "lib/libtensorpipe.so", "lib/libnpu_prof*.so"]
# These hold no code. The wheel asks for them by name, and finds its functions in libascendcl.
ALIASES = ["hccl", "hcomm", "acl_op_compiler", "ge_runner", "graph"]
ALIASES += ["acl_tdt_channel", "ascend_hal"]
CANN_NAME = re.compile(r"acl|Msprof|rt[A-Z]|Hccl")


def symbols(libraries: list[Path], which: str) -> set[str]:
    listing = subprocess.check_output(["nm", "-D", which, *libraries], text=True)
    return {line.split()[-1].partition("@")[0] for line in listing.splitlines() if " " in line}


def link(library: Path, source: str, *flags: str) -> None:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    command = [*compiler, "-shared", "-fPIC", "-xc", "-", "-o", str(library), *flags]
    subprocess.run(command, input=source, text=True, check=True)


def main(folder: Path) -> None:
    spec = importlib.util.find_spec("torch_npu")
    assert spec is not None and spec.origin is not None, "torch_npu is not installed"
    wheel = [path for name in WHEEL_LIBRARIES for path in Path(spec.origin).parent.glob(name)]
    # The wheel binds every symbol as it loads, so each has to exist.
    needed = symbols(wheel, "--undefined-only") - symbols(wheel, "--defined-only")
    working = Path(__file__).with_suffix(".c").read_text()
    failing = {name for name in needed if CANN_NAME.match(name)} - set(re.findall(r"\w+", working))
    folder.mkdir(parents=True, exist_ok=True)
    stubs = "".join(f"int {name}(void) {{ return 1; }}\n" for name in sorted(failing))
    link(folder / "libascendcl.so", working + stubs)
    for name in ALIASES:
        link(folder / f"lib{name}.so", "", f"-L{folder}", "-Wl,--no-as-needed", "-lascendcl")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
