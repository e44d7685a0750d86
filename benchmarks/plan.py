"""Holds npu-adapter plan to what cards recorded, and times it on three large jobs.

MEGATRON_LM=checkout-of-0.18 ci/environment 0.18 -m benchmarks.plan [cards] [large]
"""

from __future__ import annotations

import itertools
import json
import math
import os
import resource
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from npu_adapter.cli.output import print_table
from npu_adapter.emulator.chips import A2
from npu_adapter.planning import estimate, launcher, summary

MIB = 2**20
CARDS = json.loads(Path(__file__).with_name("card_runs.json").read_text(encoding="utf-8"))
EXPERTS = "--moe-router-topk 8 --moe-grouped-gemm --moe-token-dispatcher-type alltoall"
LARGE = {
    "Llama 3 70B": (
        64,
        """--num-layers 80 --hidden-size 8192 --ffn-hidden-size 28672 --num-attention-heads 64
        --group-query-attention --num-query-groups 8 --vocab-size 128256 --global-batch-size 512
        --tensor-model-parallel-size 8 --sequence-parallel --pipeline-model-parallel-size 4""",
    ),
    "Qwen3-235B-A22B": (
        256,
        f"""--num-layers 94 --hidden-size 4096 --num-attention-heads 64 --kv-channels 128
        --group-query-attention --num-query-groups 4 --qk-layernorm --vocab-size 151936
        --num-experts 128 --moe-ffn-hidden-size 1536 {EXPERTS} --global-batch-size 1024
        --pipeline-model-parallel-size 8 --expert-model-parallel-size 32
        --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split""",
    ),
    "DeepSeek-V3": (
        512,
        f"""--num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128
        --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --qk-head-dim 128
        --qk-pos-emb-head-dim 64 --v-head-dim 128 --qk-layernorm --vocab-size 129280
        --num-experts 256 --moe-ffn-hidden-size 2048 --moe-shared-expert-intermediate-size 2048
        --moe-layer-freq [0]*3+[1]*58 {EXPERTS} --moe-router-score-function sigmoid
        --global-batch-size 3840 --pipeline-model-parallel-size 8 --expert-model-parallel-size 64
        --decoder-last-pipeline-num-layers 5""",
    ),
}
GRID = {
    "vector_efficiency": [0.01 * step for step in range(28, 51)],
    "link_bytes": [0.25e9 * step for step in range(24, 49)],
}
MOST_MEDIAN, MOST_ERROR = 0.12, 0.35

Job = tuple[list[dict[str, Any]], float]


def stages_of(ranks: int, flags: str) -> list[dict[str, Any]]:
    script = str(Path(os.environ["MEGATRON_LM"], "pretrain_gpt.py"))
    (outcome,) = launcher.run(script, ranks, A2, [f"{CARDS['common_flags']} {flags}".split()])
    if "error" in outcome:
        sys.exit(outcome.get("details", "") + outcome["error"])
    return outcome["stages"]


def ratio(job: Job, rates: estimate.Rates) -> float:
    return estimate.step_seconds(job[0], A2, rates) / job[1]


def fits(jobs: list[Job]) -> list[estimate.Rates]:
    """The best rates without each job in turn, and then with all: least squares of log ratios."""
    candidates = [
        estimate.RATES._replace(**dict(zip(GRID, values, strict=True)))
        for values in itertools.product(*GRID.values())
    ]
    errors = {rates: [math.log(ratio(job, rates)) ** 2 for job in jobs] for rates in candidates}
    return [
        min(candidates, key=lambda rates: sum(errors[rates]) - sum(errors[rates][left : left + 1]))
        for left in range(len(jobs) + 1)
    ]


def against_cards() -> bool:
    runs = CARDS["runs"]
    jobs = [(stages_of(run["ranks"], run["flags"]), run["step_ms"] / 1000) for run in runs]
    *without, with_all = fits(jobs)
    rows, errors, excess = [], [], 0.0
    for run, job, rates in zip(runs, jobs, without, strict=True):
        recorded = run["first_step_mib"]
        pairs = [(s["first_step"], recorded.get(str(s["rank"]))) for s in job[0]]
        rest = [card[0] * MIB / ours["allocated_bytes"] - 1 for ours, card in pairs if card]
        peak = [card[1] * MIB / ours["peak_bytes"] - 1 for ours, card in pairs if card]
        excess = max([excess, *peak])
        errors.append(ratio(job, rates) - 1)
        worst = (f"{max(shares, key=abs):+.1%}" if shares else "" for shares in (rest, peak))
        rows.append((run["name"], *worst, f"{run['step_ms']:.0f} ms", f"{errors[-1]:+.0%}"))
    print_table(rows, ("JOB", "CARD AT REST", "CARD'S PEAK", "CARD'S STEP", "ESTIMATE, LEFT OUT"))
    median, most = (of(list(map(abs, errors))) for of in (statistics.median, max))
    print(f"\nError of the step: median {median:.1%}, worst {most:.1%}")
    print(f"A card's peak is at most {excess:.1%} higher, and the margin is {estimate.MARGIN:.0%}.")
    print("Fitted on all:", {name: round(getattr(with_all, name), 2) for name in GRID})
    return median <= MOST_MEDIAN and most <= MOST_ERROR and excess <= estimate.MARGIN


def large_jobs() -> bool:
    rows = []
    for name, (ranks, flags) in LARGE.items():
        began, used = time.monotonic(), sum(os.times()[2:4])
        sizes = "--bf16 --seq-length 4096 --max-position-embeddings 4096"
        plan = summary.summarize(stages_of(ranks, f"{sizes} {flags}"), A2)
        rows.append(
            (
                name,
                ranks,
                f"{time.monotonic() - began:.0f} s",
                f"{sum(os.times()[2:4]) - used:.0f} s",
                f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / MIB:.1f} GiB",
                f"{max(stage['peak_memory_bytes'] for stage in plan['ranks']) / 2**30:.1f} GiB",
            )
        )
    print_table(rows, ("JOB", "RANKS", "WALL", "CPU", "LARGEST PROCESS SO FAR", "PLANNED PEAK"))
    return True  # It has no target.


if __name__ == "__main__":
    if "MEGATRON_LM" not in os.environ:
        print("Not run: set MEGATRON_LM to a checkout of Megatron-LM 0.18, for pretrain_gpt.py.")
        sys.exit()
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    parts = {"cards": against_cards, "large": large_jobs}
    held = [parts[part]() for part in sys.argv[1:] or parts]
    sys.exit(not all(held))
