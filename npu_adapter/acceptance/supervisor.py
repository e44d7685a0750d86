"""Leads a worker through the checks, and replaces it whenever it may have been spoilt."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from npu_adapter.acceptance.definition import Check
from npu_adapter.acceptance.peers import Peers
from npu_adapter.errors import AdapterError
from npu_adapter.launch import process
from npu_adapter.settings import DISABLE, normalise_name, suggestion

#: For a worker to load torch and open its card. A first start of the emulator compiles it.
START_SECONDS = 600
_SURVIVED = {"right", "wrong", "raised"}


class Supervisor:
    def __init__(self, environ: dict[str, str], peers: Peers, seconds: float) -> None:
        self._environ, self._peers, self._seconds = environ, peers, seconds
        self._worker: process.Child | None = None
        self._starts = 0
        self._off: dict[str, str] = {}
        self._has_a5 = False
        self._passed: set[str] = set()

    def start(self) -> list[dict[str, Any]]:
        """Return what each rank's worker says of itself."""
        self._worker = process.Child("npu_adapter.acceptance.worker:serve", environ=self._environ)
        self._starts += 1
        ranks = self._peers.exchange(_answer(self._worker, START_SECONDS))
        for rank, answer in enumerate(ranks):
            where = f"on rank {rank}, " if len(ranks) > 1 else ""
            if "error" in answer:
                raise AdapterError(where + answer["error"])
            if "outcome" in answer:
                raise AdapterError(
                    f"{where}the device could not be opened: {answer['detail']}\n"
                    "npu-adapter doctor tells what to fix."
                )
        self._off = ranks[0]["off"]
        self._has_a5 = all(rank["is_a5"] for rank in ranks)
        return ranks

    def close(self) -> None:
        if self._worker:
            process.stop([self._worker])
            self._worker = None

    def run(self, check: Check, folder: str) -> dict[str, Any]:
        """Return the check's entry in the report."""
        entry = {"name": check.name, "claim": check.claim, "patch": check.patch}
        if reason := self._why_skip(check):
            return {**entry, "status": "skipped", "detail": reason}
        if check.follows or not self._worker:
            self.close()
            self.start()
        assert self._worker is not None
        began = time.monotonic()
        self._worker.send(check.name, folder, f"{self._peers.job}-group-{self._starts}")
        seconds = min(self._seconds, check.seconds or self._seconds)
        own = _answer(self._worker, seconds, self._peers.waiting_in_vain if check.ranks else bool)
        answers = self._peers.exchange(own, trouble=own["outcome"] != "right")
        if _spoils_the_worker(check, {answer["outcome"] for answer in answers}):
            self.close()
        entry = {**entry, **_verdict(check, answers)}
        if entry["status"] == "passed":
            self._passed.add(check.name)
        return {**entry, "seconds": round(time.monotonic() - began, 2)}

    def _why_skip(self, check: Check) -> str | None:
        if check.patch in self._off:
            return f"the patch is off ({self._off[check.patch]})"
        if check.needs_a5 and not self._has_a5:
            return "it needs an A5"
        if check.ranks > self._peers.world:
            return f"it needs {check.ranks} ranks: start the command with torchrun"
        if check.follows and check.follows not in self._passed:
            return f"it needs {check.follows} to pass"
        return None


def select(checks: Sequence[Check], only: str | None) -> list[Check]:
    """Keep the checks that `only` names by their own name, their group or their patch."""
    if only is None:
        return list(checks)
    groups = {check.name.partition(".")[0] for check in checks}
    chosen: set[str | None] = set()
    for word in map(normalise_name, re.findall(r"[^,\s]+", only) or [only]):
        found = [c for c in checks if word in (c.name, c.name.partition(".")[0], c.patch)]
        if not found:
            choices = {*groups, *(c.name for c in checks), *filter(None, (c.patch for c in checks))}
            raise AdapterError(f"--only {word!r} names no check. {suggestion(word, choices)}")
        chosen.update(name for check in found for name in (check.name, check.follows))
    return [check for check in checks if check.name in chosen]


def _answer(worker: process.Child, seconds: float, give_up: Callable[[], bool] = bool) -> Any:
    """Its death and its silence are answers too."""
    process.wait_until(lambda: worker.has_ended() or worker.messages or give_up(), seconds)
    has_ended = worker.has_ended()
    if worker.messages:
        return worker.messages.pop(0)
    if has_ended:
        return {"outcome": "crashed", "detail": worker.how_it_died()}
    if give_up():
        return {"outcome": "abandoned", "detail": "stopped, as another rank failed"}
    return {"outcome": "hung", "detail": f"no answer after {seconds:g} s"}


def _spoils_the_worker(check: Check, outcomes: set[str]) -> bool:
    if not outcomes <= _SURVIVED:
        return True
    # Ranks that left a check at different points would pair the wrong collectives from now on.
    may_be_out_of_step = len(outcomes) > 1 or (check.relied_on and outcomes != {"right"})
    return bool(check.ranks) and may_be_out_of_step


def _verdict(check: Check, answers: list[dict[str, Any]]) -> dict[str, Any]:
    bad = [r for r, answer in enumerate(answers) if answer["outcome"] not in ("right", "abandoned")]
    if check.name.startswith("timings."):
        return _timed(check, answers[bad[0] if bad else 0])
    if not bad:
        return {"status": "passed" if check.relied_on else "yes", **answers[0]}
    verdict = {"status": "failed" if check.relied_on else "no", **answers[bad[0]], "ranks": bad}
    if check.relied_on:
        verdict["fix"] = _fix(check)
    return verdict


def _timed(check: Check, answer: dict[str, Any]) -> dict[str, Any]:
    if "kernel_ms" not in answer:
        return {"status": "untimed", **answer}
    if answer["kernel_ms"] <= answer["replaced_ms"]:
        return {"status": "faster", **answer}
    return {"status": "slower", **answer, "fix": _fix(check)}


def _fix(check: Check) -> str:
    switch = f"Turn off the patch {check.patch}: {DISABLE}={check.patch}." if check.patch else ""
    return f"{switch} {check.fix}".strip()
