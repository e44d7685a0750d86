"""TransformerEngine pads each expert's rows for its kernels. CANN's take any number."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn


class Padding(nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()

    def forward(self, x: Tensor, m_splits: Any) -> Any:
        return x, m_splits


class Unpadding(Padding):
    def forward(self, x: Tensor, m_splits: Any) -> Tensor:
        return x
