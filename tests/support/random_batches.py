"""Random samples with documents and padding, for either side of a comparison."""

import itertools

import torch

from tests.support.context_parallel import hidden_pairs

LENGTH, VOCABULARY = 16, 64
PACKS = "packed", "padded", "tail"
PER_TOKEN = "tokens", "labels", "position_ids", "loss_mask"


def sample(kind, seed):
    generator = torch.Generator().manual_seed(seed)

    def below(limit):
        return int(torch.randint(limit, (), generator=generator))

    lengths, real, place = [LENGTH], (), torch.arange(LENGTH)
    counted, hidden = torch.ones(LENGTH, dtype=torch.bool), False
    if kind == "documents" or kind in PACKS:
        unit = 1 if kind == "documents" else 4  # Context parallelism cuts each in four.
        ends = {unit * (1 + below(LENGTH // unit)) for _ in range(below(4))} | {LENGTH}
        lengths = [end - start for start, end in itertools.pairwise([0, *sorted(ends)])]
    positions = torch.cat([torch.arange(length) for length in lengths])
    if kind == "padded":
        real = [max(length - below(4), 3) for length in lengths]
        counted = positions < torch.tensor(real).repeat_interleave(torch.tensor(lengths))
    elif kind in ("left", "right"):
        counted = (place if kind == "left" else place.flip(0)) >= below(LENGTH - 3)
        hidden = ~counted
    elif kind == "scattered":
        hidden = (torch.rand(LENGTH, LENGTH, generator=generator) < 0.3).fill_diagonal_(False)
    mask = (hidden_pairs(lengths) | hidden)[None]
    if kind == "tail":
        lengths[-1] -= 1 + below(min(lengths[-1] - 3, 5))
        counted = place < sum(lengths)
    tokens = torch.randint(VOCABULARY, (LENGTH + 1,), generator=generator)
    return {
        "tokens": tokens[:-1],
        "labels": tokens[1:],
        "position_ids": positions,
        "loss_mask": counted.float(),
        "attention_mask": mask,
        "lengths": lengths,
        "real": real,
    }


def unpacked(pack):
    """A sample for each document of the pack, with padding on the right."""
    lengths = pack["lengths"]
    starts, samples = [0, *itertools.accumulate(lengths)], []
    for start, length in zip(starts, pack["real"] or lengths, strict=False):
        rows = {name: pack[name][start : start + length] for name in PER_TOKEN}
        rows = {n: torch.nn.functional.pad(row, (0, LENGTH - length)) for n, row in rows.items()}
        samples.append({**rows, "attention_mask": hidden_pairs([LENGTH])[None]})
    return samples


def places_in_an_image(tokens, positions):
    """Multimodal RoPE's three positions. They follow the tokens, so no two documents share them."""
    return torch.stack([positions, tokens % 5, tokens // 8])
