"""A plan as the data that ``--json`` prints."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

from npu_adapter.errors import AdapterError
from npu_adapter.planning import estimate
from npu_adapter.planning.layouts import Layout

_DEFAULT_BUFFER_MB = 200
FITS, TIGHT, TOO_LARGE = _VERDICTS = "fits", "tight", "does not fit"


def ranked(layouts: list[Layout], outcomes: list[Any], chip: estimate.Chip) -> list[dict[str, Any]]:
    """Each layout's plan or error, with the fastest that fits first."""
    plans = []
    for layout, outcome in zip(layouts, outcomes, strict=True):
        plan = summarize(outcome["stages"], chip) if "stages" in outcome else outcome
        plans.append({"choices": layout.choices, **plan} if layout.choices else plan)
    return sorted(plans, key=_merit)


def summarize(stages: list[dict[str, Any]], chip: estimate.Chip) -> dict[str, Any]:
    ranks = [_stage(stage, chip) for stage in stages]
    room = estimate.CARD_MEMORY_BYTES[chip] - max(rank["hccl_buffer_bytes"] for rank in ranks)
    seconds, tokens = estimate.step_seconds(stages, chip), stages[0].get("tokens")
    return {
        "chip": chip.family,
        "chip_memory_bytes": estimate.CARD_MEMORY_BYTES[chip],
        "fits": all(rank["fits"] for rank in ranks),
        "verdict": max((rank["verdict"] for rank in ranks), key=_VERDICTS.index),
        "margin": estimate.MARGIN,
        "largest_peak_that_fits": int(room / (1 + estimate.MARGIN)),
        "step_seconds": seconds,
        "tokens_per_second": tokens and tokens / seconds,
        "micro_batches": stages[0].get("micro_batches", 1),
        "estimate": {
            "median_error": estimate.MEDIAN_ERROR,
            "worst_error": estimate.WORST_ERROR,
            "chip_rates": chip.rates._asdict(),
            "constants": {
                name: {"value": value, "origin": estimate.ORIGINS[name]}
                for name, value in estimate.RATES._asdict().items()
            },
        },
        "ranks": ranks,
    }


def _merit(plan: dict[str, Any]) -> tuple[int, float]:
    if "error" in plan:
        return len(_VERDICTS), 0
    if plan["verdict"] == TOO_LARGE:
        return _VERDICTS.index(TOO_LARGE), max(
            stage["peak_memory_bytes"] for stage in plan["ranks"]
        )
    # The batch may be among the varied flags.
    speed = plan["tokens_per_second"] or 1 / plan["step_seconds"]
    return _VERDICTS.index(plan["verdict"]), -speed


def buffer_bytes() -> int:
    """Each communicator has one buffer for sending and one for receiving."""
    size = os.environ.get("HCCL_BUFFSIZE", "").strip() or str(_DEFAULT_BUFFER_MB)
    if not size.isdecimal():
        raise AdapterError(f"HCCL_BUFFSIZE is {size!r}. Set it to a whole number of megabytes.")
    return 2 * int(size) * 2**20


def _stage(stage: dict[str, Any], chip: estimate.Chip) -> dict[str, Any]:
    traffic: dict[tuple[str, str, bool], Counter[str]] = {}
    kernels, fallbacks, work = {}, [], Counter[str]()
    for (kind, *key), each, once in stage["counts"]:
        total = round(each * stage.get("micro_batches", 1) + once)
        if kind in ("calls", "bytes"):
            row = key[1], key[0], estimate.crosses_nodes(key[2], chip)
            traffic.setdefault(row, Counter())[kind] += total
        elif kind == "work":
            work[key[0]] = each
        elif kind == "kernel":
            kernels[key[0]] = total
        elif kind == "fallback":
            fallbacks.append({"operator": key[0], "reason": key[1], "calls": total})
    buffers = stage["communicators"] * buffer_bytes()
    free = estimate.CARD_MEMORY_BYTES[chip] - stage["peak_memory_bytes"] - buffers
    margin = round(estimate.MARGIN * stage["peak_memory_bytes"])
    return {
        "rank": stage["rank"],
        "fits": free >= margin,
        "verdict": FITS if free >= margin else TIGHT if free >= 0 else TOO_LARGE,
        "margin_bytes": margin,
        **{key: stage[key] for key in ("peak_memory_bytes", "memory_bytes", "first_step")},
        "hccl_buffer_bytes": buffers,
        "micro_batch": {
            "matmul_ms": 1000 * work["matmul_seconds"],
            "roofline_ms": 1000 * work["seconds"],
            "launches": round(work["launches"]),
        },
        "collectives": [
            {
                "group": group,
                "kind": kind,
                "between_nodes": crosses,
                "calls": totals["calls"],
                "bytes": totals["bytes"],
            }
            for (group, kind, crosses), totals in sorted(traffic.items())
        ],
        "fused_kernels": dict(sorted(kernels.items())),
        "fallbacks": fallbacks,
        **{key: stage[key] for key in ("memory_over_step", "activations_over_step")},
    }
