"""At start Megatron runs ``make`` for its dataset helper, although wheels ship the helper built
and no Makefile. Up to 0.16 it also runs nvcc. Only those two calls change: the barriers around
them, which keep other ranks from loading a half-built helper, stay.

Retire it when Megatron builds nothing at start.
"""

import importlib
import platform
from pathlib import Path

from npu_adapter.errors import AdapterError
from npu_adapter.patching import Original, Patch, Target, around, returning

PATCH = Patch(
    "dataset_helpers",
    "Skips nvcc at start, and make when the dataset helper is already built.",
    [
        Target(
            "megatron.core.datasets.utils:compile_helpers()",
            around(f"{__name__}:compile_helpers"),
        ),
        Target("megatron.legacy.fused_kernels:load(args)", returning(None), until="0.16"),
    ],
)


def _load_error() -> ImportError | None:
    importlib.invalidate_caches()  # A failed import leaves the folder's listing cached.
    try:
        importlib.import_module("megatron.core.datasets.helpers_cpp")
    except ImportError as error:
        return error
    return None


def compile_helpers(original: Original) -> None:
    if (error := _load_error()) is None:
        return
    folder = Path(original.__code__.co_filename).parent
    if not (folder / "Makefile").is_file():
        raise AdapterError(
            f"Megatron's dataset helper does not load ({error}), and {folder} has no "
            "Makefile to build it. Reinstall megatron-core with this Python."
        ) from error
    original()
    if error := _load_error():
        raise AdapterError(
            f"make built Megatron's dataset helper, but it does not load ({error}). The "
            "Makefile builds for the python3 and python3-config on PATH: put those of Python "
            f"{platform.python_version()} first, and delete helpers_cpp.* in {folder}."
        ) from error
