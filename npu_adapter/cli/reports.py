"""A dry run and a plan as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from npu_adapter.cli.output import format_bytes, print_section, print_table
from npu_adapter.planning.summary import FITS, TIGHT, TOO_LARGE

_PARTS = ("weights", "gradients", "optimizer", "activations", "temporaries")


def print_dry_run(reports: list[dict[str, Any]], failure: str | None) -> None:
    extent = ", up to the failure" if failure else ""
    print(f"\nDry run on EMULATED NPUs{extent}. It shows no speed, and no kernel's workspace.\n")
    print_table(
        [
            (r["rank"], format_bytes(r["peak_memory_bytes"]), r["kernel_launches"], r["syncs"])
            for r in reports
        ],
        ("RANK", "PEAK DEVICE MEMORY", "KERNEL LAUNCHES", "HOST SYNCS"),
    )
    collectives = [
        (kind, r["rank"], traffic["calls"], format_bytes(traffic["bytes"]))
        for r in reports
        for kind, traffic in r["collectives"].items()
    ]
    print_section("collectives", sorted(collectives), ("COLLECTIVE", "RANK", "CALLS", "BYTES"))
    _print_kernels(reports, "RANKS")


def print_plan(plan: dict[str, Any]) -> None:
    stages = plan["ranks"]
    capacity = f"{plan['chip']}'s {format_bytes(plan['chip_memory_bytes'])}"
    verdict = {FITS: "fits", TIGHT: "is TIGHT on", TOO_LARGE: "DOES NOT FIT"}[plan["verdict"]]
    print(f"The job {verdict} {capacity}, planned on shapes.")
    print(
        f"To fit, it leaves {plan['margin']:.0%} of its peak free, for kernels' workspaces, "
        "fragmentation and CANN. A tight job leaves less, and may run out."
    )
    if "smallest_change" in plan:
        _print_change(plan)
    print()
    print_table(
        [
            (
                stage["rank"],
                format_bytes(stage["peak_memory_bytes"]),
                *(format_bytes(stage["memory_bytes"][part]) for part in _PARTS),
                format_bytes(stage["hccl_buffer_bytes"]),
                format_bytes(stage["margin_bytes"]),
                stage["verdict"],
            )
            for stage in stages
        ],
        ("RANK", "PEAK", *map(str.upper, _PARTS), "+ HCCL", "+ MARGIN", "VERDICT"),
    )
    work = [
        (stage["rank"], f"{each['matmul_ms']:.1f}", f"{each['roofline_ms']:.1f}", each["launches"])
        for stage in stages
        for each in [stage["micro_batch"]]
    ]
    print_section(
        "micro-batch", work, ("RANK", "A MICRO-BATCH: MATMULS, MS", "ROOFLINE", "LAUNCHES")
    )
    traffic = [
        (
            stage["rank"],
            row["group"],
            row["kind"],
            "between nodes" if row["between_nodes"] else "inside a node",
            row["calls"],
            format_bytes(row["bytes"]),
        )
        for stage in stages
        for row in stage["collectives"]
    ]
    header = ("RANK", "GROUP", "COLLECTIVE", "WHERE", "CALLS", "BYTES IN A STEP")
    print_section("collectives", traffic, header)
    _print_kernels(stages, "STAGES")
    print(f"\nEstimated step: {_speed(plan)}.")
    _print_error(plan)
    constants = plan["estimate"]["constants"].items()
    origins = [(name, f"{entry['value']:.3g}", entry["origin"]) for name, entry in constants]
    print_section("constants", origins, ("CONSTANT", "VALUE", "SOURCE"))


def print_ranking(layouts: list[dict[str, Any]]) -> None:
    rows = []
    for layout in layouts:
        if "error" in layout:
            verdict = f"fails: {layout['error']}"
        else:
            peak = format_bytes(max(stage["peak_memory_bytes"] for stage in layout["ranks"]))
            verdict = f"{peak}: {layout['verdict']}"
            verdict += f", {_speed(layout)}" * (layout["verdict"] != TOO_LARGE)
        rows.append((*layout["choices"].values(), verdict))
    print_table(rows, (*layouts[0]["choices"], "PEAK AND ESTIMATED STEP, FASTEST FIRST"))
    if "error" not in layouts[0]:
        print()
        _print_error(layouts[0])


def _print_change(plan: dict[str, Any]) -> None:
    if change := plan["smallest_change"]:
        ranks = f"on {change['ranks']} ranks" * change["has_more_ranks"]
        print(f"\nThe smallest change found: {' '.join(filter(None, [change['flags'], ranks]))}")
        peak = format_bytes(change["peak_memory_bytes"])
        print(f"Planned with it: {peak}, {change['verdict']}; a step of {_speed(change)}.")
        return
    stage = max(plan["ranks"], key=lambda stage: stage["peak_memory_bytes"])
    excess = format_bytes(stage["peak_memory_bytes"] - plan["largest_peak_that_fits"])
    largest = max(_PARTS, key=stage["memory_bytes"].get)
    print(
        f"\nNo change of Megatron's flags was found that makes it fit. Rank {stage['rank']} must "
        f"hold {excess} less, and its largest part is the {largest}."
        " Compare layouts with --vary and --ranks."
    )


def _print_kernels(ranks: list[dict[str, Any]], scope: str) -> None:
    def totals(counts: Iterable[dict[Any, int]]) -> list[tuple[Any, int]]:
        return list(sum(map(Counter, counts), Counter()).items())

    kernels = totals(rank["fused_kernels"] for rank in ranks)
    print_section("fused kernels", kernels, ("FUSED KERNEL", f"CALLS, ALL {scope}"))
    if "ai_cpu" in ranks[0]:
        on_ai_cpu = totals(rank["ai_cpu"] for rank in ranks)
        print_section("operators on the AI CPU", on_ai_cpu, ("ON THE AI CPU", "CALLS"))
    plain = ({(f["operator"], f["reason"]): f["calls"]} for r in ranks for f in r["fallbacks"])
    rows = [(operator, calls, reason) for (operator, reason), calls in totals(plain)]
    print_section("fallbacks", rows, ("PLAIN TORCH INSTEAD OF", "CALLS", "REASON"))


def _speed(plan: dict[str, Any]) -> str:
    tokens = plan["tokens_per_second"]
    return f"{plan['step_seconds']:.3g} s" + (f", {tokens:,.0f} tokens/s" if tokens else "")


def _print_error(plan: dict[str, Any]) -> None:
    estimate = plan["estimate"]
    print(
        f"Times are estimates. On 19 jobs that A2 cards recorded, their median error is "
        f"{estimate['median_error']:.0%} and the worst {estimate['worst_error']:.0%}.\n"
        "It has not been measured on A3 or A5.\n"
        f"The chip's rates are {estimate['chip_rates']['origin']}."
    )
