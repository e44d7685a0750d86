"""Turns a plan's counts into time. docs/plan.md has each constant's source, and the error."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from npu_adapter.emulator.chips import A2, A3, A5, Chip


class Rates(NamedTuple):
    between_nodes_bytes: float = 25e9
    efficiency: float = 0.75
    link_bytes: float = 10e9
    launch_seconds: float = 15e-6


CHIPS = {"A2": A2, "A3": A3, "A5": A5}
#: An A5 is planned as the 950DT, the model for training.
CARD_MEMORY_BYTES = {A2: 64 * 2**30, A3: 64 * 2**30, A5: 144 * 2**30}
RATES = Rates()
ORIGINS = {
    "between_nodes_bytes": "one 200 Gb/s port for each card; not checked against a job",
    "efficiency": "fitted: the share of the roofline that a job reaches",
    "link_bytes": "fitted: one way between two cards of a node",
    "launch_seconds": "fitted: the host's time for each launch",
}
#: Of six one-node jobs on A2 cards, each predicted by constants fitted on the other five.
MEDIAN_ERROR, WORST_ERROR = 0.16, 0.21


def crosses_nodes(ranks: Sequence[int], chip: Chip) -> bool:
    return len({rank // chip.cards_per_node for rank in ranks}) > 1


def step_seconds(stages: Sequence[dict[str, Any]], chip: Chip, rates: Rates = RATES) -> float:
    """The slowest stage sets the pace, and the others fill and drain the pipeline."""
    first = stages[0]
    each = [sum(_seconds(stage, 1, chip, rates)) for stage in stages]
    ends = []
    for stage, micro_batch in zip(stages, each, strict=True):
        work, traffic = _seconds(stage, 2, chip, rates)
        hidden = micro_batch if first.get("overlaps_data_parallel") else 0
        ends.append(work + max(0, traffic - hidden))
    bubble = (sum(each) - max(each)) / first.get("virtual_stages", 1)
    return first.get("micro_batches", 1) * max(each) + bubble + max(ends)


def _seconds(stage: dict[str, Any], column: int, chip: Chip, rates: Rates) -> tuple[float, float]:
    """Launches and traffic, of a micro-batch (column 1) or once in a step (column 2)."""
    work, traffic = {}, 0.0
    for row in stage["counts"]:
        (kind, *key), count = row[0], max(0, row[column])
        if kind == "work":
            work[key[0]] = count
        elif kind == "bytes":
            traffic += _transfer_seconds(key[0], key[2], count, chip, rates)
    device = work.get("seconds", 0) / rates.efficiency
    return device + work.get("launches", 0) * rates.launch_seconds, traffic


def _transfer_seconds(
    kind: str, ranks: Sequence[int], size: float, chip: Chip, rates: Rates
) -> float:
    nodes = len({rank // chip.cards_per_node for rank in ranks})
    if kind in ("send", "recv"):
        # Links carry both ways at once, so a rank waits for what it receives.
        rate = rates.between_nodes_bytes if nodes > 1 else rates.link_bytes
        return size / rate * (kind == "recv")
    # The cards of a node are all linked, so each of them takes its share over a link of its own.
    neighbours = len(ranks) / nodes
    outside = size * (nodes - 1) / nodes
    if kind == "all_to_all":
        inside = size / len(ranks) / rates.link_bytes * (neighbours > 1)
        return max(inside, outside / rates.between_nodes_bytes)
    inside = size / neighbours / rates.link_bytes * (neighbours > 1)
    passes = 2 if kind == "all_reduce" else 1
    return passes * (inside + outside / neighbours / rates.between_nodes_bytes)
