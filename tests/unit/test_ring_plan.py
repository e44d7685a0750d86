"""The ring's blocks cover exactly the pairs of tokens that attention is to see."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_adapter.parallel.context.order import zigzag_positions
from npu_adapter.parallel.context.ring_plan import Document, plan_step
from tests.support.context_parallel import zigzag_rows


def band(queries, keys, window):
    distance = torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)
    left, right = (10**6 if side is None else side for side in window)
    return (distance <= left) & (distance >= -right)


@st.composite
def cases(draw):
    ranks = draw(st.integers(1, 4))
    padded = [2 * ranks * n for n in draw(st.lists(st.integers(0, 4), min_size=1, max_size=3))]
    documents = [Document(n, draw(st.just(n) | st.integers(0, n))) for n in padded]
    side = st.none() | st.just(0) | st.integers(0, 20)
    return ranks, documents, (draw(side), draw(side))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(cases())
def test_each_visible_pair_is_computed_once_in_blocks_that_the_kernel_documents(case):
    ranks, documents, window = case
    lengths = [document.padded for document in documents]
    rows = [zigzag_rows(lengths, ranks, rank) for rank in range(ranks)]
    ends = torch.tensor(lengths).cumsum(0).tolist()
    assert torch.equal(zigzag_positions(ends, ranks), torch.stack(rows))
    counts = torch.zeros(ends[-1], ends[-1], dtype=torch.long)
    for rank in range(ranks):
        for source in range(ranks):
            for block in plan_step(rank, source, ranks, documents, documents, window):
                assert all(side is None or side >= 0 for side in block.window)
                for spans in (block.queries, block.keys):
                    assert len(set().union(*spans)) == sum(map(len, spans))
                for queries, keys in zip(block.queries, block.keys, strict=True):
                    visible = band(len(queries), len(keys), block.window)
                    assert visible.any(1).all()
                    counts[rows[rank][queries][:, None], rows[source][keys]] += visible
    expected = [
        torch.nn.functional.pad(band(real, real, window).long(), (0, padded - real) * 2)
        for padded, real, _ in documents
    ]
    assert torch.equal(counts, torch.block_diag(*expected))


def test_causal_work_is_the_same_on_every_rank_at_every_step():
    ranks, documents = 8, [Document(64, 64)]
    for step in range(ranks):
        work = set()
        for rank in range(ranks):
            (block,) = plan_step(
                rank, (rank - step) % ranks, ranks, documents, documents, (None, 0)
            )
            work.add(int(band(len(*block.queries), len(*block.keys), block.window).sum()))
        assert work == {32 if step else 36}
