"""What is installed on this machine, read without importing any of it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import platform
import re
import sys
from pathlib import Path

from npu_adapter.patching.releases import installed_version
from npu_adapter.version import __version__

DRIVER_INFO = Path("/usr/local/Ascend/driver/version.info")


def versions() -> dict[str, str | None]:
    return {
        "npu_adapter": __version__,
        "python": platform.python_version(),
        "torch": installed_version("torch"),
        "torch_npu": installed_version("torch_npu"),
        "cann": cann_version(),
        "driver": driver_version(),
    }


def is_importable(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def torch_is_cuda_build() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(
        spec
        and spec.origin
        and Path(spec.origin).with_name("lib").joinpath("libtorch_cuda.so").exists()
    )


def cann_version() -> str | None:
    """Read it where torch_npu does: in an install record below ASCEND_HOME_PATH."""
    if home := os.environ.get("ASCEND_HOME_PATH"):
        for depth in ("", "*/", "*/*/"):
            for record in sorted(Path(home).glob(f"{depth}ascend_*_install.info")):
                return _version_in(record)
    return None


def driver_version() -> str | None:
    return _version_in(DRIVER_INFO)


def card_nodes() -> int:
    return len(list(Path("/dev").glob("davinci[0-9]*")))


def megatron_copies() -> list[Path]:
    """Return every ``megatron/core`` folder on the path, the one that is imported first."""
    folders = [Path(entry or ".", "megatron", "core") for entry in sys.path]
    # The import system knows best: a regular package or an editable install can jump the queue.
    if (top := importlib.util.find_spec("megatron")) and top.submodule_search_locations:
        folders[:0] = [Path(root, "core") for root in top.submodule_search_locations]
    return list(dict.fromkeys(f.resolve() for f in folders if os.path.isfile(f / "__init__.py")))


def _version_in(record: Path) -> str | None:
    with contextlib.suppress(OSError):
        text = record.read_text(errors="replace")
        if match := re.search(r"^version\s*=\s*(\S+)", text, re.IGNORECASE | re.MULTILINE):
            return match[1]
    return None
