"""Finds the smallest change of flags with which a job fits.

Each kind of memory scales with the layout in a known way, which ranks the changes. A change is
offered only once the job has been planned with it.
"""

from __future__ import annotations

import itertools
import math
import shlex
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from npu_adapter.planning import layouts

MOST_TRIALS = 4
# What full recomputation frees of a layer's activations, and what sequence parallelism adds to the
# share that tensor parallelism splits. A trial corrects them.
_RECOMPUTED, _SEQUENCE_ONLY = 0.9, 0.3
_FACTORS = (2, 4, 8, 16, 32, 64)

Plan = dict[str, Any]


class Settings(NamedTuple):
    """What a job's memory depends on."""

    ranks: int
    micro_batch: int
    tensor: int
    pipeline: int
    context: int
    expert: int
    sequence_parallel: bool
    distributed_optimizer: bool
    optimizer_on_host: bool
    #: The share of the layers that are recomputed in full.
    recomputed: float

    @property
    def replicas(self) -> float:
        return self.ranks / (self.tensor * self.pipeline * self.context)


class Change(NamedTuple):
    #: How much it disturbs the job: its speed, and what else the user must arrange.
    cost: float
    settings: dict[str, Any]
    #: As ``--vary`` takes them.
    flags: dict[str, Any]


def smallest_change(
    plan: Plan, job: dict[str, Any], arguments: list[str], try_out: Callable[[int, list[str]], Plan]
) -> dict[str, Any] | None:
    """`job` is what the first stage recorded of itself, and `try_out` plans ranks and arguments."""
    if not job.get("flags"):
        return None
    now = Settings(**job["settings"])
    stage = max(plan["ranks"], key=lambda stage: stage["peak_memory_bytes"])
    room = plan["largest_peak_that_fits"]
    correction, trials, found = 0.0, 0, None
    for changes in sorted(itertools.product(*_choices(now, job)), key=_cost)[1:]:
        new = now._replace(**{k: v for change in changes for k, v in change.settings.items()})
        if not _is_valid(new, job):
            continue
        if (guess := _peak(stage["memory_bytes"], now, new, job)) + correction > room:
            continue
        flags = {flag: value for change in changes for flag, value in change.flags.items()}
        if job["flags"] == "megatron" and not any("--global-batch-size" in a for a in arguments):
            flags["global-batch-size"] = job["batch"]  # It would follow the layout.
        varied = [f"{flag}={_spelled(value, job)}" for flag, value in flags.items()]
        (layout,) = layouts.expand(arguments, varied)
        tried, trials = try_out(new.ranks, layout.arguments), trials + 1
        if "error" not in tried:
            peak = max(stage["peak_memory_bytes"] for stage in tried["ranks"])
            correction = peak - guess + max(0, room - tried["largest_peak_that_fits"])
            if tried["fits"] or (tried["verdict"] == "tight" and not found):
                found = {
                    "ranks": new.ranks,
                    "has_more_ranks": new.ranks > now.ranks,
                    "flags": shlex.join(layouts.added(arguments, layout.choices)),
                    "peak_memory_bytes": peak,
                    **{key: tried[key] for key in ("verdict", "step_seconds", "tokens_per_second")},
                }
        if tried.get("fits") or trials == MOST_TRIALS:
            break
    return found


def _cost(changes: tuple[Change, ...]) -> float:
    return sum(change.cost for change in changes)


def _spelled(value: Any, job: dict[str, Any]) -> Any:
    if value is not True:
        return value
    return "true" if job["flags"] == "ms-swift" else "on"


def _choices(now: Settings, job: dict[str, Any]) -> Iterator[list[Change]]:
    """For each setting, leaving it alone and the ways to change it."""

    def switch(cost: float, setting: str, *flags: str) -> list[Change]:
        change = Change(cost, {setting: True}, dict.fromkeys(flags, True))
        return [] if getattr(now, setting) else [change]

    def larger(cost: float, setting: str, flag: str, divides: int, most: int) -> list[Change]:
        sizes = {factor: getattr(now, setting) * factor for factor in _FACTORS[:3]}
        return [
            Change(cost + 2 * math.log2(factor), {setting: size}, {f"{flag}-parallel-size": size})
            for factor, size in sizes.items()
            if divides % size == 0 and size <= most
        ]

    on_host = ["swap-optimizer"]
    if job["flags"] == "ms-swift":
        on_host = ["optimizer-cpu-offload", "use-precision-aware-optimizer"]
    smaller = [size for size in range(now.micro_batch - 1, 0, -1) if now.micro_batch % size == 0]
    for changes in (
        switch(1, "distributed_optimizer", "use-distributed-optimizer"),
        switch(1, "sequence_parallel", "sequence-parallel"),
        switch(9, "optimizer_on_host", *on_host),
        [
            Change(3 - size / now.micro_batch, {"micro_batch": size}, {"micro-batch-size": size})
            for size in smaller
        ],
        list(_recomputing(now, job)),
        larger(3, "expert", "expert-model", job["experts"] or 1, 256),
        larger(4, "pipeline", "pipeline-model", job["layers"], 16 * job["even_stages"]),
        larger(4.5, "tensor", "tensor-model", job["key_heads"], 8),
        larger(6, "context", "context", job["tokens"] // 2, 8),
        [Change(40 * math.log2(factor), {"ranks": now.ranks * factor}, {}) for factor in _FACTORS],
    ):
        yield [Change(0, {}, {}), *changes]


def _recomputing(now: Settings, job: dict[str, Any]) -> Iterator[Change]:
    layers = max(1, job["layers"] // now.pipeline // job["virtual_stages"])
    for count in sorted({math.ceil(layers * eighths / 8) for eighths in range(1, 9)}):
        if (share := count / layers) > now.recomputed:
            method, each = ("block", count) if count < layers else ("uniform", 1)
            flags = {"granularity": "full", "method": method, "num-layers": each}
            flags = {f"recompute-{name}": value for name, value in flags.items()}
            yield Change(3 + 2 * share, {"recomputed": share}, flags)


def _is_valid(new: Settings, job: dict[str, Any]) -> bool:
    samples = new.micro_batch * new.replicas
    return (
        new.replicas.is_integer()
        and job["batch"] % samples == 0
        and job["batch"] // samples % (new.pipeline if job["virtual_stages"] > 1 else 1) == 0
        and new.ranks % (_expert_shards(new, job) * new.pipeline) == 0
        and (new.distributed_optimizer or not new.optimizer_on_host)
        and (new.sequence_parallel or not job["experts"] or new.tensor == 1)
        # A number of layers means another share of a shorter stage.
        and (new.recomputed in (0, 1) or new.pipeline == job["settings"]["pipeline"])
    )


def _expert_shards(settings: Settings, job: dict[str, Any]) -> int:
    return settings.expert * (job["expert_tensor"] or settings.tensor)


def _peak(memory: dict[str, int], now: Settings, new: Settings, job: dict[str, Any]) -> float:
    def parameters(settings: Settings, are_sharded: bool = False) -> float:
        """That a rank holds, or keeps the optimizer's state of."""
        shards = {"dense": settings.tensor, "expert": _expert_shards(settings, job)}
        before = {"dense": now.tensor, "expert": _expert_shards(now, job)}
        shares = {"dense": 1 - job["expert_share"], "expert": job["expert_share"]}
        if are_sharded:
            shards = dict.fromkeys(shards, settings.ranks // settings.pipeline)
        return (
            sum(shares[kind] * before[kind] / shards[kind] for kind in shares) / settings.pipeline
        )

    def state(settings: Settings) -> float:
        return parameters(settings, settings.distributed_optimizer)

    def tokens(settings: Settings) -> float:
        whole = 0 if settings.sequence_parallel else _SEQUENCE_ONLY
        return settings.micro_batch / settings.context * (whole + (1 - whole) / settings.tensor)

    def kept(settings: Settings) -> float:
        micro_batches = job["batch"] / (settings.micro_batch * settings.replicas)
        in_flight = min(1, micro_batches / settings.pipeline)
        return tokens(settings) * in_flight * (1 - _RECOMPUTED * settings.recomputed)

    return (
        (memory["weights"] + memory["gradients"]) * parameters(new) / parameters(now)
        + memory["optimizer"] * state(new) / state(now) * (not new.optimizer_on_host)
        + memory["activations"] * kept(new) / kept(now)
        + memory["temporaries"] * tokens(new) / tokens(now)
    )
