"""``npu_ring_attention_update``, of the patch ``attention``. It has no backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_adapter.emulator.operators.definition import FLOATS, define
from npu_adapter.emulator.operators.pages import BEFORE_A5, Page, transformer_page
from npu_adapter.emulator.operators.strides import count_hidden_copies

_NAME = "npu_ring_attention_update"
_SOURCE = "op_plugin/ops/opapi/RingAttentionUpdateKernelNpuOpApi.cpp"
_need = Page(_NAME, "Ascend/op-plugin", "517f2e7", _SOURCE).require
_PAGE = transformer_page(_NAME, "00b4bb3", "attention/ring_attention_update", "RingAttentionUpdate")


def _shapes(*tensors: Tensor, actual_seq_qlen: Any, input_layout: str, **_: str) -> tuple[Any, ...]:
    output, statistics = tensors[0], [*tensors[1:3], *tensors[4:]]
    _need(input_layout in ("SBH", "TND"), "the layout must be SBH or TND")
    is_alike = output.shape == tensors[3].shape and output.dtype == tensors[3].dtype
    _need(is_alike and output.dtype in FLOATS and output.dim() == 3, "the outputs must be alike")
    _need({x.dtype for x in statistics} == {torch.float32}, "the statistics must be float32")
    if input_layout == "TND":
        shape, (heads, width) = (*output.shape[:2], 8), output.shape[1:]
        _need(getattr(actual_seq_qlen, "dtype", None) == torch.int64, "TND needs int64 lengths")
        _PAGE.require(heads <= 256, "TND takes at most 256 heads", on=BEFORE_A5)
        fits = width <= 768 and width % 64 == 0
        _PAGE.require(fits, "TND needs a D that is a multiple of 64, up to 768", on=BEFORE_A5)
    else:
        shape = (output.shape[1], statistics[0].shape[1], len(output), 8)
    _PAGE.require({x.shape for x in statistics} == {shape}, f"the statistics must be {list(shape)}")
    _PAGE.require(output.numel(), "a tensor is empty")
    return tuple(x.new_empty(x.shape) for x in tensors[:3])


def _update(*tensors: Tensor, **options: Any) -> tuple[Tensor, ...]:
    _shapes(*tensors, **options)
    count_hidden_copies(*tensors)
    highest = torch.maximum(tensors[1], tensors[4])
    sums = [tensors[i + 2] * (tensors[i + 1] - highest).exp() for i in (0, 3)]
    total, output = sums[0] + sums[1], torch.zeros(tensors[0].shape, device="cpu")
    for own, part in zip(sums, tensors[::3], strict=True):
        share = _by_query((own / total)[..., 0], **options)
        output += (part.reshape(*share.shape, -1) * share[..., None]).view(part.shape)
    return output.to(tensors[0].dtype), highest, total


def _by_query(
    statistic: Tensor, actual_seq_qlen: Any, input_layout: str, input_softmax_layout: str
) -> Tensor:
    """As ring_attention_update_tnd.h, which by default reads ``[n, s]`` for each sequence."""
    if input_layout == "SBH":
        return statistic.permute(2, 0, 1).contiguous()
    if input_softmax_layout == "TND":
        return statistic
    bounds = actual_seq_qlen.tolist()
    _PAGE.require([bounds[0], bounds[-1]] == [0, len(statistic)], "lengths must rise from 0 to T")
    blocks = statistic.split(actual_seq_qlen.diff().tolist())
    return torch.cat([block.reshape(block.shape[::-1]).T for block in blocks]).contiguous()


define(
    f"{_NAME}(Tensor prev_attn_out, Tensor prev_softmax_max, Tensor prev_softmax_sum, "
    "Tensor cur_attn_out, Tensor cur_softmax_max, Tensor cur_softmax_sum, *, "
    'Tensor? actual_seq_qlen=None, str input_layout="SBH", str input_softmax_layout="") '
    "-> (Tensor, Tensor, Tensor)",
    _update,
    shapes=_shapes,
)
