"""When an optimizer's step is audited, and how a breach is reported."""

from __future__ import annotations

import functools
import math
import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakSet

import torch.distributed as dist

from npu_adapter.errors import AdapterError
from npu_adapter.patches.features.step_audit import copies, holdings
from npu_adapter.patches.features.step_audit.movement import Movement
from npu_adapter.patches.features.step_audit.ranks import Ranks
from npu_adapter.patching import Original, bind, holding

_MOST_FINDINGS = 8  # From each rank, and in the message.
_MOST_RANKS = 16

_audits: WeakSet[Audit] = WeakSet()
# During an audited step: by the id of a gradient, into how many ranks' norms it went.
_reach: ContextVar[dict[int, int] | None] = ContextVar("reach", default=None)


class Finding(NamedTuple):
    name: str
    fault: str
    rank: int


class Audit:
    """Of one optimizer. Without `ranks`, each checks only how far its own weights move."""

    def __init__(self, chunks: Sequence[Any], ranks: Ranks | None) -> None:
        self.chunks, self._ranks = list(chunks), ranks
        self._is_due, self._steps = True, 0
        self._name: int | None = None  # For the store. The ranks agree on it in the first audit.
        _audits.add(self)

    def make_due(self) -> None:
        if not self._is_due and self._ranks:
            self._ranks.announce(self._event(self._steps + 1))
        self._is_due = True

    def step(self, optimizer: Any, step: Callable[[], Any]) -> Any:
        self._steps += 1
        if not self._is_due:
            return step()
        config, parts = optimizer.config, list(holdings.parts_of(optimizer))
        held = copies.measure(self._shards, parts, bool(config.bf16 or config.fp16))
        movement = Movement(parts, config)
        reach: dict[int, int] = {}
        with holding(_reach, reach):
            result = succeeded, norm, _ = step()

        ranks = self._ranks_that_are_due()
        if ranks is None:
            ranks, held = Ranks(), []
        own = [not succeeded, bool(reach), len(held), secrets.randbits(40)]
        skips, norms, count, name = ranks.sum(own).tolist()
        self._is_due, self._name = False, name if self._name is None else self._name
        if skips:  # As fp16 does until it has found its loss scale.
            self.make_due()
            return result

        between_ranks = copies.breaches(held, reach if norms else None, ranks, count)
        found = [(shard.name, fault) for shard, fault in between_ranks]
        if moved := list(movement.breaches(bool(norm) and math.isfinite(norm))):
            names = holdings.names_of(self.chunks)
            found += [(names.get(id(p), f"a parameter of {p.shape}"), fault) for p, fault in moved]
        if ranks.sum([len(found)])[0]:
            first = [Finding(*each, dist.get_rank()) for each in sorted(found)[:_MOST_FINDINGS]]
            raise AdapterError(_report(ranks.gather(first)))
        return result

    @functools.cached_property
    def _shards(self) -> list[holdings.Shard]:
        """Listing them can be collective, so it is done only at the first step, by all ranks."""
        return list(holdings.shards_of(self.chunks))

    def _event(self, step: int) -> str:
        return f"npu_adapter/step_audit/{self._name}/due at step {step}"

    def _ranks_that_are_due(self) -> Ranks | None:
        """All, or none. It is asked after the step, by when each has made its loads."""
        if self._ranks is None or self._name is None:
            return self._ranks
        return self._ranks if self._ranks.all_announced(self._event(self._steps)) else None


def _report(found: Sequence[Finding]) -> str:
    ranks = defaultdict(list)
    for finding in sorted(found):
        ranks[finding.name, finding.fault].append(finding.rank)
    lines = ["step_audit: this optimizer step shows that the job would train wrongly."]
    for (name, fault), holders in list(ranks.items())[:_MOST_FINDINGS]:
        listed = sorted(set(holders))
        shown = ", ".join(map(str, listed[:_MOST_RANKS])) + ", ..." * (len(listed) > _MOST_RANKS)
        lines.append(f"  {name} on rank{'s' * (len(listed) > 1)} {shown}: {fault}.")
    if len(ranks) >= _MOST_FINDINGS:
        lines.append("  Further parameters may be affected.")
    return "\n".join([*lines, "If this is intended, set NPU_ADAPTER_DISABLE=step_audit."])


def build_optimizer(original: Original, *args: Any, **kwargs: Any) -> Any:
    optimizer = original(*args, **kwargs)
    given = bind(original, args, kwargs).arguments
    # Not in a weak dictionary: a model's config leads back to its optimizer.
    optimizer.step_audit = Audit(given["model_chunks"], Ranks.of_optimizer(given))
    return optimizer


def step(original: Original, self: Any) -> Any:
    audit = vars(self).get("step_audit")
    return audit.step(self, lambda: original(self)) if audit else original(self)


def take_norm(original: Original, *args: Any, **kwargs: Any) -> Any:
    reach = _reach.get()
    if reach is not None:
        given = bind(original, args, kwargs).arguments
        size = dist.get_world_size(given["grad_stats_parallel_group"])
        for gradient in given["grads_for_norm"]:
            # Megatron sums those of FSDP2 over their mesh too.
            mesh = getattr(gradient, "device_mesh", None)
            reach[id(gradient)] = size * (mesh.size() if mesh else 1)
    return original(*args, **kwargs)


def load_optimizer(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(self, *args, **kwargs)
    if audit := vars(self).get("step_audit"):
        audit.make_due()
    return result


def load_module(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(self, *args, **kwargs)
    for audit in _audits:
        if any(module is self for chunk in audit.chunks for module in chunk.modules()):
            audit.make_due()
    return result
