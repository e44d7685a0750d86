"""The gated delta rule over one span of chunks, and its gradients.

For a chunk that begins with the state S, where f and e are each token's decay from the chunk's
start and to its end, and G holds the decays between tokens:

    new = (I + strictly lower(beta k k' * G))^-1 (beta v - f beta k S)
    o = (q k' * G) new + f q S
    S = f[-1] S + (e k)' new

So a chunk is an affine map of the state, and the loop is one launch for each, in both directions.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, baddbmm, bmm
from torch.nn import functional

from npu_adapter.ops.device_cache import device_cache
from npu_adapter.ops.ssm.chunks import Decays, dense, passed_on, to_heads

EPS = 1e-6
#: Larger triangles are inverted by halves, which moves fewer bytes and takes more launches.
_MASKED = 32


def inverse_length(x: Tensor) -> Tensor:
    return (x.square().sum(-1, keepdim=True) + EPS).rsqrt()


class DeltaSpan:
    """A `chunks.Span`. Its own tensors have one row for each chunk, sample and head."""

    def __init__(
        self,
        scale: float,
        normalize: bool,
        state: Tensor,
        v: Tensor,
        q: Tensor,
        k: Tensor,
        g: Tensor,
        beta: Tensor,
    ) -> None:
        self.scale, self.rows, self.groups = scale, v.shape[:3], k.shape[2]
        q, k = (to_heads(t, v.shape[2], 2) for t in (q, k))
        v, q, k, g, beta = (dense(t, state.dtype).flatten(0, 2) for t in (v, q, k, g, beta))
        self.inverse_lengths = [inverse_length(t) for t in (q, k)] if normalize else []
        if normalize:
            q, k = q * self.inverse_lengths[0], k * self.inverse_lengths[1]
        self.v, self.q, self.k, self.beta = v, q, k, beta.unsqueeze(-1)
        self.decays = decays = Decays(g)
        self.from_start, self.to_end = decays.from_start.unsqueeze(-1), decays.to_end.unsqueeze(-1)

        self.k_beta = k * self.beta
        self.overlaps = bmm(self.k_beta, k.mT) * decays.between
        self.solver = _unit_lower_inverse(self.overlaps)
        written = bmm(self.solver, v * self.beta)
        # Negative, like all that a token takes out of the state.
        self.erased = bmm(self.solver, self.k_beta * -self.from_start)
        self.k_at_end = k * self.to_end
        identity = _block_masks(k.shape[-1], k.device, k.dtype, 1)[0]
        self.maps = bmm(self.k_at_end.mT, self.erased).addcmul_(self.from_start[:, -1:], identity)
        self.entering, self.final = self._pass(state, self.maps, bmm(self.k_at_end.mT, written))
        self.new = baddbmm(written, self.erased, self.entering.flatten(0, 2))
        self.scores = bmm(q, k.mT) * decays.between

    def output(self) -> Tensor:
        earlier = bmm(self.q * self.from_start, self.entering.flatten(0, 2))
        output = baddbmm(earlier, self.scores, self.new, beta=self.scale, alpha=self.scale)
        return output.unflatten(0, self.rows)

    def gradients(self, for_output: Tensor, for_final: Tensor) -> Sequence[Tensor]:
        q, k, between, entering = self.q, self.k, self.decays.between, self.entering.flatten(0, 2)
        d_output = dense(for_output, q.dtype).flatten(0, 2) * self.scale
        d_new = bmm(self.scores.mT, d_output)
        offsets = bmm((q * self.from_start).mT, d_output).baddbmm_(self.erased.mT, d_new)
        d_leaving, d_state = self._pass(for_final, self.maps.mT, offsets, backwards=True)
        d_leaving = d_leaving.flatten(0, 2)
        del offsets
        # That of the system's right side, beta v - f beta k S.
        d_right = bmm(self.solver.mT, d_new.baddbmm_(self.k_at_end, d_leaving))
        del d_new

        d_whole = _dots(entering.flatten(1), d_leaving.flatten(1))
        d_k = bmm(self.new, d_leaving.mT)
        del d_leaving
        d_to_end = _dots(d_k, k)
        d_k.mul_(self.to_end)

        d_scores, d_q = bmm(d_output, self.new.mT), bmm(d_output, entering.mT)
        del d_output
        d_exponents, d_from_start = d_scores * self.scores, _dots(d_q, q)
        d_q.mul_(self.from_start).baddbmm_(d_scores.mul_(between), k)
        d_k.baddbmm_(d_scores.mT, q)
        del d_scores

        # These two are the gradients' negatives.
        d_overlaps, d_k_beta = bmm(d_right, self.new.mT).tril_(-1), bmm(d_right, entering.mT)
        d_exponents.addcmul_(d_overlaps, self.overlaps, value=-1)
        d_from_start -= _dots(d_k_beta, self.k_beta)
        d_k_beta.mul_(self.from_start).baddbmm_(d_overlaps.mul_(between), k)
        d_k.baddbmm_(d_overlaps.mT, self.k_beta, alpha=-1).addcmul_(d_k_beta, self.beta, value=-1)
        del d_overlaps

        d_g = self.decays.gradient(d_exponents, d_from_start, d_to_end, d_whole)
        d_beta = _dots(d_right, self.v) - _dots(d_k_beta, k)
        for d_unit, unit, factor in zip((d_q, d_k), (q, k), self.inverse_lengths, strict=False):
            d_unit.addcmul_(unit, _dots(d_unit, unit).unsqueeze(-1), value=-1).mul_(factor)
        d_v, d_q, d_k, d_g, d_beta = (
            t.unflatten(0, self.rows) for t in (d_right.mul_(self.beta), d_q, d_k, d_g, d_beta)
        )
        if self.groups != self.rows[2]:
            d_q, d_k = (t.unflatten(2, (self.groups, -1)).sum(3) for t in (d_q, d_k))
        return d_state, d_v, d_q, d_k, d_g, d_beta

    def _pass(
        self, state: Tensor, maps: Tensor, offsets: Tensor, backwards: bool = False
    ) -> tuple[Tensor, Tensor]:
        operands = (t.unflatten(0, (self.rows[0], -1)) for t in (offsets, maps))
        handed, last = passed_on(baddbmm, state.flatten(0, 1), *operands, backwards=backwards)
        return handed.unflatten(1, state.shape[:2]), last.unflatten(0, state.shape[:2])


def _dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def _unit_lower_inverse(matrix: Tensor) -> Tensor:
    """The inverse of I + the strictly lower triangle, by inverting ever larger diagonal blocks.

    CANN solves triangular systems only on the AI CPU. The shorter product (I - A)(I + A^2)...
    cancels terms of 1e17 when a chunk's keys are alike, as those of a repeated token are.
    """
    size = matrix.shape[-1]
    if size > _MASKED:
        half = size // 2
        blocks = torch.cat([matrix[:, :half, :half], matrix[:, half:, half:]])
        upper, lower = _unit_lower_inverse(blocks).chunk(2)
        corner = bmm(bmm(lower, matrix[:, half:, :half]), upper).neg_()
        return torch.cat([functional.pad(upper, (0, half)), torch.cat([corner, lower], 2)], 1)
    identity, *corners = _block_masks(size, matrix.device, matrix.dtype, size.bit_length())
    if not corners:
        return torch.ones_like(matrix)
    inverse = torch.addcmul(identity, matrix, corners[0], value=-1)
    for corner in corners[1:]:
        inverse = baddbmm(inverse, bmm(inverse, matrix * corner), inverse, alpha=-1)
    return inverse


@device_cache(maxsize=None)
def _block_masks(
    size: int, device: torch.device, dtype: torch.dtype, count: int
) -> Sequence[Tensor]:
    """The identity, then the lower left corners of the diagonal blocks of 2, 4 and so on."""
    levels = [[(i ^ j).bit_length() if i >= j else -1 for j in range(size)] for i in range(size)]
    with torch.inference_mode(False):
        return [(torch.tensor(levels) == level).to(device, dtype) for level in range(count)]
