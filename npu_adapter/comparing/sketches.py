"""Small stand-ins for large tensors: fixed random projections, and the sum of squares.

Both add up over shards, so any two layouts can be compared. The projections show the angle between
two tensors, and the sums their sizes. They are made on the host, by none of the kernels under test.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Sequence

import numpy as np

PER_TOKEN, PER_SIDE = 4, 16
SAMPLE_ROOM = 2**12
_BLOCK = 2**16


@functools.lru_cache(maxsize=16)
def _block(number: int, directions: int, seed: int) -> np.ndarray:
    # Unlike numpy's newer generators, this one gives the same numbers in every release.
    signs = np.random.RandomState([seed, number]).randint(2, size=(_BLOCK, directions), dtype="i1")
    return ((2 * signs - 1) / math.sqrt(directions)).astype(np.float32)


def _signs(start: int, count: int, directions: int, seed: int) -> np.ndarray:
    """A random row for each index of an axis."""
    numbers = range(start // _BLOCK, (start + count - 1) // _BLOCK + 1)
    blocks = [_block(number, directions, seed) for number in numbers]
    return (np.concatenate(blocks) if blocks[1:] else blocks[0])[start % _BLOCK :][:count]


def of_tokens(rows: np.ndarray, shard: int = 0, shards: int = 1, sections: int = 1) -> np.ndarray:
    """`rows` is ``[tokens, features]``, and holds that shard of each section of the features."""
    width = rows.shape[1] // sections
    starts = [(section * shards + shard) * width for section in range(sections)]
    signs = np.concatenate([_signs(start, width, PER_TOKEN, 0) for start in starts])
    with np.errstate(all="ignore"):
        return np.column_stack([rows @ signs, np.einsum("ij,ij->i", rows, rows)])


def of_piece(piece: np.ndarray, offset: Sequence[int], whole: Sequence[int]) -> np.ndarray:
    """`piece` lies at `offset` in a parameter of the shape `whole`."""
    inner = tuple(slice(o, o + n) for o, n in zip(offset[1:], piece.shape[1:], strict=True))
    left = _signs(offset[0], len(piece), PER_SIDE, 1)
    right = _signs(0, math.prod(whole[1:]), PER_SIDE, 2).reshape(*whole[1:], PER_SIDE)[inner]
    rows = piece.reshape(len(piece), -1)
    with np.errstate(all="ignore"):
        projections = left.T.astype(float) @ (rows @ right.reshape(-1, PER_SIDE))
        return np.append(projections, np.einsum("ij,ij->i", rows, rows).sum(dtype=float))


def first_sample(parameter: str) -> int:
    """The address of the first of its sampled elements. The others follow."""
    return int.from_bytes(hashlib.sha256(parameter.encode()).digest()[:6], "big") * SAMPLE_ROOM


def norm(sketch: np.ndarray) -> float:
    return math.sqrt(sketch[..., -1].sum())


def distance(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.linalg.norm(second[..., :-1] - first[..., :-1]))


def angle(first: np.ndarray, second: np.ndarray) -> float:
    """The distance that remains once both have the norm 1. Neither may be zero."""
    return distance(first / norm(first), second / norm(second))
