"""Compares the losses and gradient norms in two training logs."""

from __future__ import annotations

import codecs
import io
import math
import re
from pathlib import Path
from statistics import fmean
from typing import Any

from npu_adapter.errors import AdapterError

Log = dict[str, dict[int, float]]

#: The mean relative error above which Huawei's guide to aligning a model sees a fault.
BAR = 0.01
MEASURES = {"loss": "loss", "grad_norm": "gradient norm"}
#: So many steps show that a short log agrees with a long one.
_ENOUGH_STEPS = 10

_IS = r"""["']?\s*[:=]?\s*["']?(?:np\.float\d+\()?"""
_NUMBER = r"([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b))"
_STEP = re.compile(rf"(?<![\w/])(?:iteration|iter|step|global_step(?:/max_steps)?){_IS}(\d+)", re.I)
#: The first that a line has. Lines also hold auxiliary losses.
_PATTERNS = {
    "loss": [
        re.compile(rf"{name}{_IS}{_NUMBER}", re.I)
        for name in (r"\blm[ _]loss", r"\btrain/loss", r"\bactor/pg_loss", r"(?<![\w/])loss")
    ],
    "grad_norm": [
        re.compile(rf"{name}{_IS}{_NUMBER}", re.I)
        for name in (r"\bactor/grad_norm", r"\bgrad(?:ient)?[ _-]?norm")
    ],
}
_EVALUATION = re.compile(r"\b(val|valid|validation|eval|evaluation|test) loss", re.I)
#: Megatron leaves a loss that is NaN out of its line, and also that of a step that it skips.
_NOT_SKIPPED_OR_NAN = re.compile(r"number of (skipped iterations: 0\b|nan iterations: [1-9])")
_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


def read(path: str) -> Log:
    """Each measure by step. Where a job was resumed, the later line for a step counts."""
    found: Log = {name: {} for name in MEASURES}
    try:
        with open(path, "rb") as file:  # Only once, since it may be a pipe.
            is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            lines = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", "replace")
            for line in (" ".join(_COLOURS.sub("", line).split()) for line in lines):
                if _EVALUATION.search(line) or not (step := _STEP.search(line)):
                    continue
                for name, patterns in _PATTERNS.items():
                    if value := next(filter(None, (p.search(line) for p in patterns)), None):
                        found[name][int(step[1])] = float(value[1])
                    elif name == "loss" and _NOT_SKIPPED_OR_NAN.search(line):
                        found[name][int(step[1])] = math.nan
    except OSError as error:
        raise AdapterError(f"cannot read {path}: {error.strerror}.") from None
    if not found["loss"]:
        raise AdapterError(
            f"{path} has no line with a step and a loss, such as 'iteration 5/100 | lm loss: 7.9'. "
            "Megatron prints them on its last rank, so take the log of the last node."
        )
    return found


def compare(first: str, second: str) -> dict[str, Any]:
    logs = read(first), read(second)
    measures: dict[str, dict[str, Any]] = {}
    notes = []
    for name, words in MEASURES.items():
        theirs, ours = (log[name] for log in logs)
        steps = sorted(theirs.keys() & ours.keys())
        if name == "grad_norm":  # Under fp16 both jobs overflow in their first steps.
            steps = [s for s in steps if math.isfinite(theirs[s]) or math.isfinite(ours[s])]
        elif not steps:
            raise AdapterError(f"{first} and {second} have no step in common.")
        if len(steps) < max(len(theirs), len(ours)) or not steps:
            notes.append(
                f"The first log has the {words} at {len(theirs)} steps and the second at "
                f"{len(ours)}, of which {len(steps)} could be compared."
            )
        if not steps:
            continue
        errors = [_error(theirs[step], ours[step]) for step in steps]
        over = (step for step, error in zip(steps, errors, strict=True) if error > BAR)
        measures[name] = {
            "mean_relative_error": _finite(fmean(errors)),
            "largest_relative_error": _finite(max(errors)),
            "agree": fmean(errors) <= BAR,
            "first_failing_step": next(over, None),
            "steps": steps,
            "values": [[_finite(log[step]) for step in steps] for log in (theirs, ours)],
            "errors": list(map(_finite, errors)),
        }
    agree = all(measure["agree"] for measure in measures.values())
    failing = [(m["first_failing_step"], n) for n, m in measures.items()]
    failure = None
    if agree:
        _refuse_too_little(logs, measures)
    else:
        step, name = min((each for each in failing if each[0] is not None), key=lambda e: e[0])
        direction = "forward" if name == "loss" else "backward"
        failure = {"step": step, "module": MEASURES[name], "direction": direction}
    if logs[0] == logs[1]:
        notes.append("The logs hold the very same numbers. Check that they are of two jobs.")
    return {"agree": agree, "first": failure, "bar": BAR, **measures, "notes": notes}


def _refuse_too_little(logs: tuple[Log, Log], measures: dict[str, dict[str, Any]]) -> None:
    """A few steps can show a difference, but not that there is none."""
    for side, log in zip(("first", "second"), logs, strict=True):
        if broken := [step for step, loss in log["loss"].items() if not math.isfinite(loss)]:
            raise AdapterError(
                f"the {side} log's loss is not finite at step {min(broken)}, which the other "
                "lacks. The steps in common agree; cut that log to them, or run the other job on."
            )
    counts, common = [len(log["loss"]) for log in logs], len(measures["loss"]["steps"])
    if 2 * common < (max(counts) if common < _ENOUGH_STEPS else min(counts)):
        raise AdapterError(
            f"the logs have the loss at {counts[0]} and {counts[1]} steps, and only {common} in "
            "common, too few to show that they agree. Run both jobs over the same steps with one "
            "--log-interval, or cut the logs to the steps that you mean."
        )
    if not any(any(measure["values"][0]) for measure in measures.values()):
        raise AdapterError("both logs hold only zeros. Name the logs of jobs that train.")


def _error(wanted: float, got: float) -> float:
    if not (math.isfinite(wanted) and math.isfinite(got)):
        return math.inf
    return abs(got - wanted) / abs(wanted) if wanted else math.inf if got else 0.0


def _finite(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


def draw(report: dict[str, Any], logs: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in MEASURES if name in report]
    figure = Figure(figsize=(6 * len(names), 7), layout="constrained")
    columns = figure.subplots(2, len(names), sharex=True, squeeze=False).T
    for (above, below), name in zip(columns, names, strict=True):
        measure, marker = report[name], "." if len(report[name]["steps"]) < 50 else None
        curves = [
            above.plot(measure["steps"], values, style, marker=marker, linewidth=1)[0]
            for values, style in zip(measure["values"], ("-", "--"), strict=True)
        ]
        above.legend(curves, [log.replace("$", r"\$") for log in logs])
        above.set(title=MEASURES[name].capitalize())
        errors = [error and 100 * error for error in measure["errors"]]
        below.plot(measure["steps"], errors, color="tab:red", marker=marker, linewidth=1)
        below.axhline(100 * BAR, color="black", linestyle="--", label="Bar for the mean")
        below.set(xlabel="Step", ylabel="Relative error (%)", ylim=(0, None))
        below.legend()
    figure.savefig(path)
