"""At start Megatron runs ``make`` for its dataset helper, although wheels ship the helper built
and no Makefile. Up to 0.16 it also runs nvcc. Only those two calls change: the barriers around
them, which keep other ranks from loading a half-built helper, stay.

Retire it when Megatron builds nothing at start.
"""

import functools
import importlib
from pathlib import Path
from typing import Any

from npu_adapter.errors import AdapterError
from npu_adapter.patch import Patch, Target


def _unless_built(original: Any) -> Any:
    @functools.wraps(original)
    def compile_helpers() -> None:
        try:
            importlib.import_module("megatron.core.datasets.helpers_cpp")
            return
        except ImportError as error:
            folder = Path(original.__code__.co_filename).parent
            if not (folder / "Makefile").is_file():
                raise AdapterError(
                    f"Megatron's dataset helper does not load ({error}), and {folder} has no "
                    "Makefile to build it. Reinstall megatron-core with this Python."
                ) from error
        original()
        # The failed import above cached the folder's listing.
        importlib.invalidate_caches()

    return compile_helpers


def _no_cuda_kernels(original: Any) -> Any:
    return lambda args: None


PATCH = Patch(
    "dataset_helpers",
    "Skips nvcc at start, and make when the dataset helper is already built.",
    [
        Target("megatron.core.datasets.utils:compile_helpers", _unless_built, parameters=[]),
        Target(
            "megatron.legacy.fused_kernels:load",
            _no_cuda_kernels,
            parameters=["args"],
            until="0.16",
        ),
    ],
)
