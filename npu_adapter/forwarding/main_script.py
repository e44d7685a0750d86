"""Answers the main script's queries about CUDA with the NPU.

The script was compiled before it imported the adapter, so it cannot be translated. Every other
caller still learns that there is no CUDA.
"""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from npu_adapter.errors import AdapterError
from npu_adapter.translation import questions


def queries() -> list[str]:
    """Nothing is wrapped for a script that asks nothing."""
    path = questions.main_script()
    tree = questions.tree_that_asks(path) if path else None
    if tree is None:
        return []
    if lines := _unanswerable(tree):
        raise AdapterError(
            f"{path} compares a tensor's device with 'cuda' on line {', '.join(map(str, lines))}, "
            "which is false on an NPU. Use is_cuda there, or have the script translated: "
            "python -m npu_adapter run SCRIPT ARGS"
        )
    return ["torch:Tensor.is_cuda", *(f"torch:cuda.{name}" for name in sorted(questions.NAMES))]


def answered(original: Any) -> Any:
    from npu_adapter.translation.cuda_namespace import cuda

    path = questions.main_script()

    def by_caller(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
        def answer(*args: Any) -> Any:
            caller = getattr(inspect.currentframe(), "f_back", None)
            return (ours if caller and caller.f_code.co_filename == path else theirs)(*args)

        return answer

    if not callable(original):
        return property(by_caller(_is_on_npu, original.__get__))
    return functools.wraps(original)(by_caller(getattr(cuda, original.__name__), original))


def _is_on_npu(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "npu"


def _unanswerable(tree: ast.AST) -> list[int]:
    """A device is torch's own C type, and tells everyone its real name."""
    comparisons = [node for node in ast.walk(tree) if isinstance(node, ast.Compare | ast.Call)]
    lines = {
        name: sorted({n.lineno for n in comparisons if questions.compares_device(n, name, True)})
        for name in ("cuda", "npu")
    }
    # A script that tests for both knows what it does.
    return [] if lines["npu"] else lines["cuda"]
