"""Operators that A2 and A3 run on the AI CPU for some dtypes, which is slow but not wrong.

The lists are those of CANN 9.0's ops-math and ops-nn. Many rarer operators have one too.
"""

from __future__ import annotations

import torch

_FLOATS = [torch.float16, torch.bfloat16, torch.float32]
_ARITHMETIC = [*_FLOATS, torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64]

#: By operator, the dtypes of its result that stay on the AI Core.
AI_CORE_TYPES: dict[str, list[torch.dtype]] = {
    "aten::sort": _FLOATS,
    "aten::topk": _FLOATS,
    "aten::bincount": [],
    "aten::searchsorted": [],
    "aten::_index_put_impl_": [*_FLOATS, torch.bool, torch.int8, torch.int32],
    "aten::sum": _ARITHMETIC,
    **{f"aten::cumsum{form}": [*_FLOATS, torch.int32] for form in ("", "_")},
    **{
        f"aten::{name}{form}": [*_ARITHMETIC, torch.complex64]
        for name in ("add", "mul")
        for form in ("", "_")
    },
}
