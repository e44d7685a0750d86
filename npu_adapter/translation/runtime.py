"""What translated code calls."""

from __future__ import annotations

from typing import Any

from npu_adapter.translation.cuda_namespace import cuda, no_cuda
from npu_adapter.translation.packages import import_or_defer, import_when_called, require
from npu_adapter.translation.spellings import among, as_cuda, by_either_name, either, to_npu
from npu_adapter.translation.triton import refuse_triton, triton_stand_in

__all__ = [
    "among",
    "as_cuda",
    "by_either_name",
    "cuda",
    "eager",
    "either",
    "import_from_cuda",
    "import_or_defer",
    "import_when_called",
    "no_cuda",
    "refuse_triton",
    "require",
    "to_npu",
    "triton_stand_in",
]


def eager(model: Any = None, **options: Any) -> Any:
    """Stand in for `torch.compile`, whose default backend needs Triton."""
    return eager if model is None else model


def import_from_cuda(path: str) -> Any:
    value: Any = cuda
    for name in path.split(".")[2:]:
        try:
            value = getattr(value, name)
        except AttributeError as error:
            raise ImportError(str(error), name=path) from None
    return value
