"""The compiled half of the emulator (csrc/). Importing this module builds it if need be."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch

from npu_adapter.emulator import build


def _search_flags() -> list[str]:
    # pip keeps everything inside the torch package; conda-forge uses the prefix and pybind11's.
    roots = [Path(torch.__file__).resolve().parent]
    pybind11 = importlib.util.find_spec("pybind11")
    if pybind11 is not None and pybind11.origin is not None:
        roots.append(Path(pybind11.origin).parent)
    roots += [Path(p) for p in (sys.prefix, sys.base_prefix) if Path(p, "conda-meta").is_dir()]
    return [f for root in roots for f in (f"-isystem{root / 'include'}", f"-L{root / 'lib'}")]


_EXTENSION = build.Extension(
    name="npu_emulator_runtime",
    sources=Path(__file__).parent / "csrc",
    flags=(
        "-std=c++20",
        "-O1",
        "-DNDEBUG",
        "-fvisibility=hidden",
        "-s",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        "-lc10",
        "-ltorch_cpu",
        "-ltorch_python",
    ),
    built_against=f"{torch.__version__} {torch.version.git_version} {torch.version.cuda}",
)

runtime: Any = build.load(_EXTENSION, _search_flags())
