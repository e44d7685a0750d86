"""Stock operators whose CPU kernels do not behave as the card's do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import (
    FLOATS,
    count_launch,
    host_generator,
    override,
    reserve_random,
)
from npu_adapter.emulator.operators.pages import BEFORE_A5, Page, math_page, nn_page
from npu_adapter.emulator.operators.unordered import in_finishing_order

_ADAMW = nn_page("_fused_adamw_", "optim/apply_adam_w_v2", "ApplyAdamWV2")
_DROPOUT = math_page("native_dropout", "random/drop_out_do_mask", "DropoutDoMask")
_EMBEDDING = nn_page(
    "embedding_dense_backward", "index/embedding_dense_grad_v2", "EmbeddingDenseBackward"
)
_HISTC = math_page("histc", "math/histogram_v2", "Histc")
_INDEX_ADD = nn_page("index_add_", "index/inplace_scatter_add", "IndexAdd")
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_COUNTED = (torch.float16, torch.float32, *_INTEGERS)


def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The schema has no generator, so the CPU's kernel would draw from the CPU's."""
    mask = torch.ones_like(x, dtype=torch.bool, memory_format=torch.contiguous_format)
    if train is False:
        return x, mask
    mask.bernoulli_(1 - p, generator=host_generator(*reserve_random(x.numel())))
    return x * mask * (0 if p == 1 else 1 / (1 - p)), mask


def _fused_adamw(
    parameters: list[Tensor],
    gradients: list[Tensor],
    averages: list[Tensor],
    squares: list[Tensor],
    maxima: list[Tensor],
    steps: list[Tensor],
    **options: Any,
) -> None:
    """A loop over the tensors that ignores the grad scaler's arguments."""
    count_launch("_fused_adamw_", len(parameters))
    count_launch("sub", len(parameters))
    options.update(grad_scale=None, found_inf=None)
    steps = [step.float() for step in steps]
    torch._fused_adamw_(parameters, gradients, averages, squares, maxima, steps, **options)


def _histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    """Devices take integers too."""
    return torch.histc(x if x.is_floating_point() else x.double(), bins, low, high).to(x.dtype)


def _embedding_backward(gradient: Tensor, indices: Tensor, *options: Any) -> Tensor:
    rows = gradient.reshape(indices.numel(), gradient.shape[-1])
    shuffled = in_finishing_order(rows, indices.flatten())
    return torch.ops.aten.embedding_dense_backward(*shuffled, *options)


def _index_add(total: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any) -> Tensor:
    if dim == 0 and index.shape == source.shape[:1] != ():
        source, index = in_finishing_order(source, index)
    return total.index_add_(dim, index, source, alpha=alpha)


def _check_operand(page: Page, x: Tensor, dtypes: Sequence[torch.dtype] | None = FLOATS) -> None:
    page.require(dtypes is None or x.dtype in dtypes, f"it does not support {x.dtype}")
    page.require(x.dim() <= 8, f"it takes at most 8 dimensions, not {x.dim()}")


def _check_adamw(*lists: list[Tensor], **_: Any) -> None:
    for parameter, *others in zip(*lists[:4], strict=True):
        _check_operand(_ADAMW, parameter)
        _ADAMW.require(
            all((x.shape, x.dtype) == (parameter.shape, parameter.dtype) for x in others),
            "the gradient and both moments must have the parameter's shape and dtype",
        )
    _ADAMW.require(all(step.numel() == 1 for step in lists[5]), "a step must be one number")


def _check_embedding(gradient: Tensor, indices: Tensor, weights: int, *_: Any) -> None:
    _check_operand(_EMBEDDING, gradient)
    _EMBEDDING.require(
        max(indices.numel(), weights) < 2**31, "it is exact only below 2**31 rows", on=BEFORE_A5
    )


override("index_add_", _index_add, lambda x, *_, **__: _check_operand(_INDEX_ADD, x, None))
override("embedding_dense_backward", _embedding_backward, _check_embedding)
override("native_dropout", _dropout, lambda x, *_: _check_operand(_DROPOUT, x))
override("_fused_adamw_", _fused_adamw, _check_adamw, count=False)
override("histc", _histc, lambda x, *_: _check_operand(_HISTC, x, _COUNTED))
