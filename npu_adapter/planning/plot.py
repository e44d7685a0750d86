"""Draws each stage's memory over a step."""

from __future__ import annotations

from typing import Any

from matplotlib.figure import Figure

_GIB = 2**30


def draw(plan: dict[str, Any], path: str) -> None:
    figure = Figure(figsize=(9, 5), layout="constrained")
    axes = figure.subplots()
    for number, stage in enumerate(plan["ranks"], 1):
        course = stage["memory_over_step"]
        shares = [100 * point / max(1, len(course) - 1) for point in range(len(course))]
        label = f"stage {number} (rank {stage['rank']})"
        axes.plot(shares, [held / _GIB for held in course], label=label, linewidth=1.2)
    capacity = plan["chip_memory_bytes"]
    if max(stage["peak_memory_bytes"] for stage in plan["ranks"]) > capacity / 4:
        axes.axhline(capacity / _GIB, color="black", linestyle="--", label=f"{plan['chip']} memory")
    axes.set(
        title="Device memory over a step, planned on shapes (repeated micro-batches left out)",
        xlabel="Share of the step's launches (%)",
        ylabel="Tensors (GiB)",
        xlim=(0, 100),
        ylim=(0, None),
    )
    figure.legend(loc="outside right upper", fontsize="small")
    figure.savefig(path)
