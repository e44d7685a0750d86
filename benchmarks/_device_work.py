"""Counts a job on shapes alone, with the planner's count, and notes the line behind each launch."""

import contextlib
import functools
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.fx.traceback

from benchmarks._jobs import Job
from benchmarks._step import Step
from npu_adapter import emulator, undo
from npu_adapter.emulator import shapes
from npu_adapter.ops import guard
from npu_adapter.ops.fallback import fallbacks
from npu_adapter.planning.megatron_job import route_evenly

_OURS = re.compile(r".*/((?:megatron|npu_adapter|mindspeed|patches)/.*)")
# These only pass a call on.
_PASSES_ON = re.compile(
    r"/(emulator|planning|patching|translation|forwarding|guard)/|/ops/(derivatives|memo)|"
    r"core/(utils|typed_torch)\.py"
)
_LAYERS = ("/transformer_layer.py", "/mamba_layer.py")
_FIELDS = ("launches", "bytes", "matmul_seconds", "seconds")


class Sites:
    """Totals by part ("layers" or "ends"), line and operator."""

    def __init__(self) -> None:
        self.totals: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
        self.layer_parameters: set[int] = set()
        self._is_on = False

    def launch(self, work: shapes.Work) -> None:
        if not self._is_on:
            return
        part, line = _origin()
        node: Any = torch._C._current_autograd_node()
        if node:
            made_in, made_at = node.metadata.get("traceback_", ["ends ?"])[0].split(" ", 1)
            is_layers = id(getattr(node, "variable", None)) in self.layer_parameters
            part = "layers" if is_layers or "layers" in (part, made_in) else "ends"
            line = f"{made_at} (backward)" if line == "?" else line
        self.totals[part, line, work.operator].update({f: getattr(work, f) for f in _FIELDS})

    def of(self, phase: Callable[[], Any]) -> dict[str, Counter[str]]:
        """Run it, and return the totals of each part."""
        self.totals.clear()
        with self._watching():
            phase()
        parts = {"layers": Counter[str](), "ends": Counter[str]()}
        for (part, _, _), totals in self.totals.items():
            parts[part].update(totals)
        return parts

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        # Anomaly mode stores what this function returns with each of autograd's nodes.
        noted = mock.patch.object(torch.fx.traceback, "format_stack", lambda: [" ".join(_origin())])
        with noted, torch.autograd.set_detect_anomaly(True, check_nan=False):
            self._is_on = True
            yield
            self._is_on = False


def _origin() -> tuple[str, str]:
    frame: Any = sys._getframe()
    line = "?"
    while frame and frame.f_code.co_name != "_engine_run_backward":
        path = frame.f_code.co_filename
        if line == "?" and (name := _short(path)):
            line = f"{name}:{frame.f_lineno}"
        if path.endswith(_LAYERS):
            return "layers", line
        frame = frame.f_back
    return "ends", line


@functools.cache
def _short(path: str) -> str | None:
    found = _OURS.match(path)
    return found[1] if found and not _PASSES_ON.search(found[1]) else None


def count(job: Job, is_ours: bool) -> dict[str, Any]:
    """Call it in a process of its own."""
    from megatron.core.transformer.moe.router import TopKRouter

    sites = Sites()
    shapes.start(ranks=job.ranks, on_launch=sites.launch)
    guard.run_without_values()
    if is_ours:
        undo("step_audit")  # It judges values, and these are only shapes.
    TopKRouter.routing = functools.partialmethod(
        functools.partial(route_evenly, TopKRouter.routing)
    )
    torch.get_device_module("npu").set_device(0)
    torch.distributed.init_process_group("hccl")
    step = Step(job.but(perform_initialization=False))
    sites.layer_parameters = set(map(id, step.gpt.decoder.layers.parameters()))
    if job.requests:
        return _of_passes(sites, step.decoding().step_modern)

    step.whole()
    zeroing = sites.of(step.zero)["ends"]
    found = _of_passes(sites, step.passes)
    reducing = sites.of(step.reduce)["ends"]
    emulator.reset_usage()
    resting = shapes.held_bytes()
    # Without values the gradients' norm is zero, and a real step clips.
    with mock.patch("megatron.core.optimizer.optimizer.get_grad_norm_fp32", _large_norm()):
        stepping = sites.of(step.optimizer.step)["ends"]
    held = sum(parameter.numel() for parameter in step.gpt.parameters())
    chained = getattr(step.optimizer, "chained_optimizers", [step.optimizer])
    owned = sum(parameter.numel() for part in chained for parameter in part.get_parameters())
    found["for_a_parameter"] = {
        "bytes": stepping["bytes"] / owned,
        "temporary_bytes": (emulator.usage().peak_memory - resting) / owned,
        "seconds": stepping["seconds"] / owned + (zeroing + reducing)["seconds"] / held,
    }
    found["bytes_for_a_logit"] = _of_loss(sites, step)
    return found


def _large_norm() -> Callable[..., Any]:
    from megatron.core.optimizer.optimizer import get_grad_norm_fp32

    return lambda *args, **kwargs: get_grad_norm_fp32(*args, **kwargs) + 1


def _of_passes(sites: Sites, passes: Callable[[], Any]) -> dict[str, Any]:
    emulator.reset_usage()
    fallbacks.clear()
    resting = shapes.held_bytes()
    parts = sites.of(passes)
    usage = emulator.usage()
    return {
        **parts,
        "sites": [[*key, totals] for key, totals in sites.totals.items()],
        "above_rest": usage.peak_memory - resting,
        "ai_cpu": usage.ai_cpu.total(),
        "fallbacks": [": ".join(key) for key in fallbacks],
    }


def _of_loss(sites: Sites, step: Step) -> float:
    shape = step.labels.shape[1], 1, step.job.vocabulary // step.job.tp
    logits = torch.empty(shape, dtype=torch.bfloat16, device="npu", requires_grad=True)
    product = logits * 1  # Stock Megatron's loss changes its input.

    def loss() -> None:
        total = step.gpt.compute_language_model_loss(step.labels, product).sum()
        torch.autograd.grad(total, product)

    return sites.of(loss)["ends"]["bytes"] / logits.numel()
