"""Draws each stage's memory over a step, by kind."""

from __future__ import annotations

from typing import Any

from matplotlib.figure import Figure

_GIB = 2**30
_MOST_COLUMNS = 4
_AT_REST = ("weights", "gradients", "optimizer")
_COLOURS = {
    "weights": "#0072b2",
    "gradients": "#56b4e9",
    "optimizer": "#009e73",
    "activations": "#e69f00",
    "temporaries": "#cc79a7",
}


def draw(plan: dict[str, Any], path: str) -> None:
    stages = plan["ranks"]
    columns = min(len(stages), _MOST_COLUMNS)
    rows = -(-len(stages) // columns)
    figure = Figure(figsize=(5 + 3 * columns, 2 + 3 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, squeeze=False, sharey=True).flatten()
    for unused in panels[len(stages) :]:
        unused.remove()
    highest = max(stage["peak_memory_bytes"] for stage in stages)
    limits = {
        f"{plan['chip']} memory": (plan["chip_memory_bytes"], "--"),
        "fits with the margin": (plan["largest_peak_that_fits"], ":"),
    }
    shown = {name: limit for name, limit in limits.items() if highest > limit[0] / 4}
    for number, (axes, stage) in enumerate(zip(panels, stages, strict=False), 1):
        _draw_stage(axes, stage)
        for name, (limit, style) in shown.items():
            axes.axhline(limit / _GIB, color="black", linestyle=style, linewidth=1, label=name)
        axes.set_title(f"Stage {number} (rank {stage['rank']}): {stage['verdict']}", fontsize=10)
    top = max([highest, *(limit for limit, _ in shown.values())])
    panels[0].set_ylim(0, 1.12 * top / _GIB)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles[::-1], labels[::-1], loc="outside right center", fontsize="small")
    figure.suptitle("Device memory over a step, planned on shapes")
    figure.supxlabel(
        "Share of the step's launches (%), without repeated micro-batches", fontsize=10
    )
    figure.supylabel("Tensors (GiB)", fontsize=10)
    figure.savefig(path)


def _draw_stage(axes: Any, stage: dict[str, Any]) -> None:
    course, peak = stage["memory_over_step"] or [0], stage["peak_memory_bytes"]
    shares = [100 * point / max(1, len(course) - 1) for point in range(len(course))]
    sizes = {kind: [stage["memory_bytes"][kind]] * len(course) for kind in _AT_REST}
    sizes |= {"activations": stage["activations_over_step"] or [0], "temporaries": course}
    left, bands = course, []
    for kind in _COLOURS:
        band = list(map(min, left, sizes[kind]))
        left = [held - part for held, part in zip(left, band, strict=True)]
        bands.append([part / _GIB for part in band])
    axes.stackplot(shares, bands, labels=list(_COLOURS), colors=list(_COLOURS.values()))
    at = shares[course.index(max(course))]
    axes.plot(at, peak / _GIB, "v", color="black", clip_on=False)
    when = ", in the first step" if peak == stage["first_step"]["peak_bytes"] > max(course) else ""
    axes.annotate(
        f"peak {peak / _GIB:.3g} GiB{when}",
        (at, peak / _GIB),
        xytext=(0, 7),
        textcoords="offset points",
        horizontalalignment="left" if at < 50 else "right",
        fontsize="small",
    )
    axes.set_xlim(0, 100)
