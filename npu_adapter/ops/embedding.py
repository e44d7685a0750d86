"""An embedding's gradient is a whole table, of which only the tokens' rows are not zero.

Autograd builds and delivers that table as ever. A note on its memory says which rows to add.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from npu_adapter.ops.masked_writes import MaskedFills
from npu_adapter.torch_compat import version_counter

_NOTE = "npu_adapter_rows"
# A row that is picked moves about four times the bytes of one that is added with all the others.
_ROWS_FOR_A_TOKEN = 4
# Nothing says that a write by index takes offsets beyond int32.
_MOST_INDEXED = 2**31 - 1


class NotedLookups(MaskedFills):
    """Within it, a lookup's gradient gets that note."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if func is functional.embedding and result.grad_fn is not None:
            tokens, table = args
            is_worth_it = 0 < _ROWS_FOR_A_TOKEN * tokens.numel() <= len(table)
            if is_worth_it and type(table) is nn.Parameter and table.numel() <= _MOST_INDEXED:
                result.grad_fn.register_hook(functools.partial(_note, tokens))
        return result


def _note(tokens: Tensor, gradients: tuple[Tensor | None, ...], _: Any) -> None:
    if (table := gradients[0]) is not None:
        vars(table.untyped_storage())[_NOTE] = tokens, version_counter(table)


def add_rows(gradient: Tensor, total: Tensor) -> bool:
    """``total += gradient`` to the bit, if the gradient is still one lookup's and nothing else."""
    tokens, version = vars(gradient.untyped_storage()).get(_NOTE, (None, None))
    if tokens is None or version != version_counter(gradient) or not total.is_contiguous():
        return False
    rows = tokens.flatten()
    # A token that comes twice writes the same sum twice.
    total.index_put_((rows,), total.index_select(0, rows).add_(gradient.index_select(0, rows)))
    return True
