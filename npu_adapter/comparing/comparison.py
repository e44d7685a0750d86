"""Compares two records, step by step and from cheap to dear, up to the first difference."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from npu_adapter.comparing import data, training
from npu_adapter.comparing.files import Record, Step
from npu_adapter.comparing.findings import LIMITS, STAGES, Finding, Limits, Tally
from npu_adapter.comparing.layers import Layers
from npu_adapter.comparing.options import DECISIVE
from npu_adapter.errors import AdapterError
from npu_adapter.settings import DISABLE

_MOST_FINDINGS = 20
#: A module's results move by up to so many times as much as its weights have.
_PER_DRIFT = 10
_PADDING = (
    "Megatron pads the vocabulary to a multiple of --make-vocab-size-divisible-by times the "
    "tensor-parallel size. Choose that flag so that both come out equal."
)


def compare(first: Record, second: Record) -> dict[str, Any]:
    if first.about["against"] == second.about["job"]:
        first, second = second, first
    comparison = _Comparison(first, second)
    found: list[Finding] = []
    for stage in comparison.stages():
        if found := list(itertools.islice(stage, _MOST_FINDINGS)):
            break
    tally = comparison.tally
    if not found and not (tally.counts.get("forward") and tally.counts.get("gradients")):
        raise AdapterError(
            "these records have no output or no gradient in common, so nothing shows that they "
            f"agree. Record the second job with --against. {' '.join(tally.notes)}".strip()
        )
    differences = [_as_json(finding, comparison.step, second.about) for finding in found]
    settings = first.about["settings"], second.about["settings"]
    return {
        "agree": not found,
        "first": differences[0] if found else None,
        "differences": differences,
        "steps": comparison.step,
        "precision": comparison.precision,
        "stages": {
            stage: {"compared": tally.counts[stage], "closest": tally.closest.get(stage)}
            for stage in STAGES
            if stage in tally.counts
        },
        "sides": [_side(record) for record in (first, second)],
        "other_settings": {
            name: [value, settings[1][name]]
            for name, value in settings[0].items()
            if name not in DECISIVE and settings[1].get(name, value) != value
        },
        "notes": tally.notes,
    }


class _Comparison:
    def __init__(self, first: Record, second: Record) -> None:
        self._records, self.tally, self.step = (first, second), Tally(), 0
        self.precision = _precision(first, second)
        settings = second.about["settings"]
        state = [settings.get(f"{name}_dtype", "float32") for name in ("exp_avg", "exp_avg_sq")]
        is_elementwise = settings.get("optimizer") in ("adam", "adamw", "fusedadam", "sgd")
        self._updates = training.Updates(is_elementwise, set(state) == {"float32"}, self.tally)
        self._is_against = second.about["against"] == first.about["job"]
        self._has_stepped = False

    def stages(self) -> Iterator[Iterator[Finding]]:
        first, second = self._records
        if first.about["job"] == second.about["job"]:
            self.tally.note("Both folders hold the same record, so this shows nothing.")
        elif not self._is_against:
            self.tally.note(
                "The second job was not recorded --against the first, so errors accumulate from "
                "layer to layer, and the limits are wider."
            )
        if first.steps != second.steps:
            self.tally.note(
                f"The first record has {first.steps} steps, and the second {second.steps}."
            )
        yield self._settings()
        for number in range(min(first.steps, second.steps)):
            self.step = number + 1
            yield from self._one_step(first.step(number), second.step(number))

    def _settings(self) -> Iterator[Finding]:
        first, second = (record.about["settings"] for record in self._records)
        for name in DECISIVE:
            if name not in first or name not in second:
                continue
            if self.tally.exceeds("config", name, 2 * (first[name] != second[name])):
                detail = (
                    f"{name} is {first[name]} in the first job, and {second[name]} in the second"
                )
                advice = _PADDING if name == "vocab_size" else f"Give both jobs the same {name}."
                yield Finding("config", "config", detail, advice=advice)

    def _one_step(self, first: Step, second: Step) -> Iterator[Iterator[Finding]]:
        tally, limits = self.tally, LIMITS[self.precision]
        skipped = [side.facts[0]["skipped"] for side in (first, second)]
        if all(skipped):
            tally.note("Steps that both optimizers skipped for an overflow were not compared.")
            return
        pairs = data.compare(first, second, self._is_against, tally)
        if isinstance(pairs, Finding):
            yield iter([pairs])
            return
        drift = 0.0
        if self._has_stepped:
            yield self._updates.arrived(first, second)
            drift = _PER_DRIFT * training.drift(first, second, tally)
        elif not any(skipped):
            yield training.first_weights(first, second, limits, tally)
        self._note_gaps(first, second)
        layers = Layers(first, second, pairs, limits, drift, tally)
        yield layers.forward()
        if any(skipped):
            detail = f"only the {'first' if skipped[0] else 'second'} job's gradients overflowed"
            advice = "Under fp16, give both jobs one fixed --loss-scale."
            yield iter([Finding("optimizer", "optimizer", detail, advice=advice)])
        yield layers.backward()
        # A parameter's gradient sums over all tokens, also those that were not replayed.
        summed: Limits = limits if pairs.is_replayed.all() and not layers.flips else layers.limits
        yield training.gradients(first, second, summed, tally)
        yield self._updates.compare(first, second, summed)
        self._has_stepped = True

    def _note_gaps(self, first: Step, second: Step) -> None:
        for side in first, second:
            if any(facts["left_out"] for facts in side.facts):
                self.tally.note(
                    "Parameters outside the model's sharded state dict were not compared."
                )
            if not any("layers" in block for facts in side.facts for block in facts["blocks"]):
                self.tally.note("One job's layers could not be watched, and were not compared.")


def _precision(*records: Record) -> str:
    """The coarsest format in which either side computes."""
    used = set()
    for record in records:
        settings = record.about["settings"]
        used |= {settings["params_dtype"]}
        used |= {dtype for facts in record.step(0).facts for dtype in facts["dtypes"]}
        used |= {"fp8"} if settings.get("fp8") or settings.get("fp4") else set()
        # TransformerEngine multiplies fp32 matrices in TF32.
        used |= {"tf32"} if record.about["device"] == "cuda" else set()
    return next((name for name in LIMITS if name in used), "float32")


def _side(record: Record) -> dict[str, Any]:
    shown = "device", "is_emulated", "world", "layout", "versions"
    return {"folder": str(record.folder), **{name: record.about[name] for name in shown}}


def _as_json(finding: Finding, step: int, about: dict[str, Any]) -> dict[str, Any]:
    patches = [name for name in finding.patches if name in about["patches"] and _runs(name, about)]
    switches = [name for name in patches if name not in ("hccl", "te_spec", "context_parallel")]
    advice = finding.advice
    if not advice and switches:
        advice = f"Record the second job again with {DISABLE}={switches[0]}."
        advice += f" If that does not help, try {', '.join(switches[1:])}." * bool(switches[1:])
    elif not advice and about["device"] == "npu":
        advice = "No optional patch serves it. 'npu-adapter check' tests the card and HCCL."
    found = {"patches": patches, "advice": advice, "direction": finding.direction}
    return {**dataclasses.asdict(finding), **found, "step": step or None}


def _runs(patch: str, about: dict[str, Any]) -> bool:
    """Whether a job with these settings can reach a patch that is on."""
    settings, layout = about["settings"], about["layout"]
    only_if = {
        "swiglu": settings.get("activation_func") == "silu",
        "gelu": "gelu" in str(settings.get("activation_func")),
        "rope": settings.get("position_embedding_type") != "learned_absolute",
        "activation_clamp": settings.get("activation_func_clamp_value"),
        "context_parallel": layout["cp"] > 1,
        "hccl": about["world"] > 1,
        "tp_overlap": layout["tp"] > 1,
        "parameter_marks": about["world"] > 1,
        "mla_gradients": settings.get("multi_latent_attention"),
        "sparse_attention": settings.get("experimental_attention_variant") == "dsa",
        "gated_delta_net": settings.get("experimental_attention_variant") == "gated_delta_net",
        "grad_accumulation": settings.get("gradient_accumulation_fusion"),
        "delayed_wgrad": settings.get("delay_wgrad_compute"),
        "moe_aux_loss_scale": settings.get("moe_aux_loss_coeff"),
        "tied_embedding_gradient": settings.get("share_embeddings_and_output_weights"),
        "fp32_residual": settings.get("fp32_residual_connection"),
        "optimizer_precision": settings.get("use_precision_aware_optimizer"),
        "optimizer_offload": settings.get("optimizer_cpu_offload"),
        "optimizer_swap": settings.get("swap_optimizer"),
        "muon": "muon" in str(settings.get("optimizer")),
    }
    return bool(only_if.get(patch, True))
