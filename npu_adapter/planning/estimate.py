"""Turns a plan's counts into time. docs/plan.md has each constant's source, and the error."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from npu_adapter.emulator.chips import A2, A3, A5, Chip


class Rates(NamedTuple):
    vector_efficiency: float = 0.37
    link_bytes: float = 8.25e9
    between_nodes_bytes: float = 25e9
    launch_seconds: float = 15e-6
    wait_seconds: float = 200e-6
    load_spread: float = 0.15


CHIPS = {"A2": A2, "A3": A3, "A5": A5}
#: An A5 is planned as the 950DT, the model for training.
CARD_MEMORY_BYTES = {A2: 64 * 2**30, A3: 64 * 2**30, A5: 144 * 2**30}
RATES = Rates()
ORIGINS = {
    "vector_efficiency": "fitted: the share of its roofline that attention or a non-matmul reaches",
    "link_bytes": "fitted: one way between two cards of a node",
    "between_nodes_bytes": "assumed: one 200 Gb/s port for each card",
    "launch_seconds": "assumed: the host's time for each launch",
    "wait_seconds": "assumed: the device's idle time after the host has waited for it",
    "load_spread": "assumed: the standard deviation of an expert's load, over its mean",
}
#: Of 19 jobs on Ascend cards, each predicted by constants fitted on the others.
MEDIAN_ERROR, WORST_ERROR = 0.08, 0.34
#: What "fits" leaves free, as a share of the planned peak. Cards' peaks were up to 16% higher, and
#: fragmentation and CANN's own memory come on top of those.
MARGIN = 0.25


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
    """Work and uncovered traffic, of a micro-batch (column 1) or once in a step (column 2)."""
    work: dict[str, float] = defaultdict(float)
    routes: dict[tuple[Any, ...], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for row in stage["counts"]:
        (figure, *key), count = row[0], max(0, row[column])
        if figure == "work":
            work[key[0]] = count
        elif figure in ("bytes", "covered", "cover"):
            routes[key[0], key[1], tuple(key[2])][figure] = count
    busiest, traffic = _busiest_load(stage.get("job", {}), rates), 0.0
    for (kind, group, ranks), counts in routes.items():
        for_a_byte = _transfer_seconds(kind, ranks, 1, chip, rates)
        if "expert" in group and "data parallel" not in group:
            for_a_byte *= busiest
        traffic += counts["bytes"] * for_a_byte - min(
            counts["covered"] * for_a_byte, counts["cover"]
        )
    device = work["cube_seconds"] + work["expert_seconds"] * busiest
    device += work["vector_seconds"] / rates.vector_efficiency
    # The host runs ahead of the device, except where it waits for it.
    busy = max(device, work["launches"] * rates.launch_seconds)
    return busy + work["waits"] * rates.wait_seconds, max(0, traffic)


def _busiest_load(job: dict[str, Any], rates: Rates) -> float:
    """All wait for the rank whose experts got the most tokens. This is its load over the mean."""
    if not job.get("experts"):
        return 1
    ranks = job["settings"]["expert"]
    # The largest of n normal draws lies about sqrt(2 ln n) deviations above their mean.
    return 1 + rates.load_spread * math.sqrt(2 * math.log(ranks) * ranks / job["experts"])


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
