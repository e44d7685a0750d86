"""Compares the losses and gradient norms in two training logs."""

from __future__ import annotations

import codecs
import math
import re
from pathlib import Path
from statistics import fmean
from typing import Any

from npu_adapter.errors import AdapterError

#: The mean relative error above which Huawei's guide to aligning a model sees a fault.
BAR = 0.01
MEASURES = {"loss": "loss", "grad_norm": "gradient norm"}

_IS = r"""["']?\s*[:=]?\s*["']?(?:np\.float\d+\()?"""
_NUMBER = r"([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan\b|inf(?:inity)?\b))"
_STEP = re.compile(rf"(?<![\w/])(?:iteration|iter|step|global_step(?:/max_steps)?){_IS}(\d+)", re.I)
#: The first that a line has. Lines also hold auxiliary losses.
_PATTERNS = {
    "loss": [
        re.compile(rf"{name}{_IS}{_NUMBER}", re.I)
        for name in (r"\blm[ _]loss", r"\btrain/loss", r"\bactor/pg_loss", r"(?<![\w/])loss")
    ],
    "grad_norm": [re.compile(rf"\bgrad(?:ient)?[ _-]?norm{_IS}{_NUMBER}", re.I)],
}
_EVALUATION = re.compile(r"\b(validation|test) loss", re.I)
_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


def read(path: str) -> dict[str, dict[int, float]]:
    """Each measure by step. Where a job was resumed, the later line for a step counts."""
    found: dict[str, dict[int, float]] = {name: {} for name in MEASURES}
    try:
        with open(path, "rb") as file:
            is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with open(path, encoding="utf-16" if is_wide else "utf-8-sig", errors="replace") as lines:
            for line in (_COLOURS.sub("", line) for line in lines):
                if _EVALUATION.search(line) or not (step := _STEP.search(line)):
                    continue
                for name, patterns in _PATTERNS.items():
                    if value := next(filter(None, (p.search(line) for p in patterns)), None):
                        found[name][int(step[1])] = float(value[1])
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
        if not steps and name == "loss":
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
    if not agree:
        step, name = min((each for each in failing if each[0] is not None), key=lambda e: e[0])
        direction = "forward" if name == "loss" else "backward"
        failure = {"step": step, "module": MEASURES[name], "direction": direction}
    return {"agree": agree, "first": failure, "bar": BAR, **measures, "notes": notes}


def _error(wanted: float, got: float) -> float:
    if not (math.isfinite(wanted) and math.isfinite(got)):
        # Under fp16 both jobs overflow in their first steps.
        return 0.0 if math.isinf(wanted) and wanted == got else math.inf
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
