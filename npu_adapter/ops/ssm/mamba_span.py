"""Mamba-2's scan over one span of chunks, and its gradients.

For a chunk that begins with the state S, where f and e are each token's decay from the chunk's
start and to its end, and G holds the decays between tokens:

    y = (C B' * G) (dt x) + f C S' + D x
    S = f[-1] S + (e dt x)' B

x and y are held as [head size, tokens]. A group's heads are then one matrix, and B and C are never
repeated for them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, bmm
from torch.nn import functional

from npu_adapter.ops.ssm.chunks import Decays, dense, heads_in_group, passed_on


class MambaSpan:
    """A `chunks.Span`. Its own tensors have one row for each chunk, sample and head or group."""

    def __init__(
        self,
        state: Tensor,
        x: Tensor,
        dt: Tensor,
        log_decay: Tensor,
        B: Tensor,
        C: Tensor,
        D: Tensor,
        z: Tensor | None = None,
    ) -> None:
        self.rows, self.group_rows, self.dtype = x.shape[:3], B.shape[:3], state.dtype
        self.group = heads_in_group(x.shape[2], B.shape[2])
        self.x, self.dt, self.D = (self._rows(t.mT) for t in (x, dt.unsqueeze(-1), D))
        self.B, self.C = self._rows(B), self._rows(C)
        self.z = None if z is None else self._rows(z.mT)
        self.decays = decays = Decays(self._rows(log_decay))
        self.from_start, self.to_end = decays.from_start.unsqueeze(1), decays.to_end.unsqueeze(1)

        self.written = self.x * self.dt
        self.at_end = self._by_group(self.written * self.to_end)
        self.entering, self.final = self._pass(state, bmm(self.at_end, self.B))
        self.states = self.entering.view(len(self.B), -1, state.shape[-1])
        self.earlier = bmm(self.states, self.C.mT).view(self.x.shape)
        products = bmm(self.C, self.B.mT).unsqueeze(1)
        self.scores = (decays.between.unflatten(0, (-1, self.group)) * products).flatten(0, 1)

    def output(self) -> Tensor:
        y = self._ungated()
        return (y if self.z is None else y * functional.silu(self.z)).mT.unflatten(0, self.rows)

    def gradients(self, for_output: Tensor, for_final: Tensor) -> Sequence[Tensor]:
        d_y, d_gate = self._rows(for_output.mT), []
        if self.z is not None:
            d_gate = [torch.ops.aten.silu_backward(self._ungated().mul_(d_y), self.z).mT]
            d_y = functional.silu(self.z).mul_(d_y)

        d_earlier = self._by_group(d_y * self.from_start)
        d_leaving, d_state = self._pass(for_final, bmm(d_earlier, self.C), backwards=True)
        d_C = bmm(d_earlier.mT, self.states)
        del d_earlier
        d_whole = (d_leaving * self.entering).sum((-2, -1))
        d_leaving = d_leaving.view(self.states.shape)
        d_B, d_written = bmm(self.at_end.mT, d_leaving), bmm(d_leaving, self.B.mT).view(d_y.shape)
        del d_leaving
        d_to_end, d_from_start = (d_written * self.written).sum(1), (d_y * self.earlier).sum(1)
        d_written.mul_(self.to_end).baddbmm_(d_y, self.scores)

        d_scores = bmm(d_y.mT, self.written)
        d_products = (d_scores * self.decays.between).unflatten(0, (-1, self.group)).sum(1)
        d_log = self.decays.gradient(d_scores.mul_(self.scores), d_from_start, d_to_end, d_whole)
        del d_scores
        d_B.baddbmm_(d_products.mT, self.C)
        d_C.baddbmm_(d_products, self.B)

        d_dt, d_D = (d_written * self.x).sum(1), (d_y * self.x).sum_to_size(self.D.shape)
        d_x = d_written.mul_(self.dt).addcmul_(d_y, self.D)
        return (
            d_state,
            *(t.unflatten(0, self.rows) for t in (d_x.mT, d_dt, d_log)),
            *(t.unflatten(0, self.group_rows) for t in (d_B, d_C)),
            *(t.unflatten(0, self.rows) for t in (d_D.mT, *d_gate)),
        )

    def _ungated(self) -> Tensor:
        y = bmm(self.written, self.scores.mT)
        return y.addcmul_(self.earlier, self.from_start).addcmul_(self.x, self.D)

    def _rows(self, tensor: Tensor) -> Tensor:
        return dense(tensor, self.dtype).flatten(0, 2)

    def _by_group(self, tensor: Tensor) -> Tensor:
        return tensor.view(len(self.B), -1, tensor.shape[-1])

    def _pass(self, state: Tensor, added: Tensor, backwards: bool = False) -> tuple[Tensor, Tensor]:
        whole = self.decays.from_start[:, -1].contiguous().view(*self.rows, 1, 1)
        added = added.view(-1, *state.shape)
        return passed_on(torch.addcmul, state, added, whole, backwards=backwards)
