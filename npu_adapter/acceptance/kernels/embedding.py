"""The embedding's masked rows under tensor parallelism."""

from __future__ import annotations

from npu_adapter.acceptance.comparison import noise, same
from npu_adapter.acceptance.definition import check
from npu_adapter.ops.masked_writes import MaskedFills


@check("the rows of another shard's tokens are zeroed by a fill", "embedding")
def masked_rows() -> None:
    rows, mask = noise(2, 200, 96), noise(2, 200) > 0
    on_device = rows.to("npu")
    with MaskedFills():
        on_device[mask.to("npu"), :] = 0.0
    same("the masked rows", on_device, rows * ~mask[..., None])
