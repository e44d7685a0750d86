"""FP8 against bf16 on an emulated A5: Qwen3-8B by the roofline, and a small model's losses.

Nothing is timed. The roofline is that of npu-adapter plan, at the A5's announced rates.
Beside the recipes' losses stand a control in fp32, and a planted fault that must miss the target:
delayed scaling that clips at an eighth of the maximum.
"""

import argparse
import dataclasses
import functools
import math
import os
import sys
from statistics import fmean
from typing import Any, NamedTuple

os.environ.update(NPU_ADAPTER_EMULATE="1", NPU_ADAPTER_CHIP="A5", RANK="0", WORLD_SIZE="1")
os.environ.update(TORCH_DEVICE_BACKEND_AUTOLOAD="0", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import npu_adapter  # noqa: F401

# isort: split
import megatron.core.models.gpt  # noqa: F401
import torch

from benchmarks import _device_work
from benchmarks._jobs import QWEN
from benchmarks._step import Step
from benchmarks.step import micro_batch_ms
from npu_adapter.acceptance import job as training
from npu_adapter.emulator import shapes
from npu_adapter.launch.process import in_forks
from npu_adapter.ops import guard

TIME_TARGET, LOSS_TARGET = 0.72, 0.01
STEPS, WINDOW, LR = 300, 10, 5e-4
MODEL = "qwen3-8b"
RECIPES: dict[str, dict[str, Any]] = {
    "bf16": {},
    "mxfp8": {"fp8": "e4m3", "fp8_recipe": "mxfp8"},
    "blockwise": {"fp8": "e4m3", "fp8_recipe": "blockwise"},
    "tensorwise": {"fp8": "hybrid", "fp8_recipe": "tensorwise"},
    "delayed": {
        "fp8": "hybrid",
        "fp8_recipe": "delayed",
        "fp8_amax_history_len": 16,
        "fp8_amax_compute_algo": "max",
    },
}
CONTROL, FAULT = "fp32", "clipping"
RUNS = {"bf16": {}, CONTROL: {}, **RECIPES, FAULT: RECIPES["delayed"] | {"fp8_margin": -3}}


class Schedule(NamedTuple):
    batch: int
    beta2: float
    warm_up: int
    last_share: float

    def lr(self, step: int) -> float:
        if step < self.warm_up:
            return LR * (step + 1) / self.warm_up
        cosine = (1 + math.cos(math.pi * (step - self.warm_up) / (STEPS - self.warm_up))) / 2
        return LR * (self.last_share + (1 - self.last_share) * cosine)


# Chosen by the control alone, whose gap never grows beyond that of the first steps.
USUAL = Schedule(batch=32, beta2=0.95, warm_up=30, last_share=0.1)
# Its gradients have spikes, which amplify any rounding.
ROUGH = Schedule(batch=4, beta2=0.999, warm_up=0, last_share=1)


def roofline_ms(recipe: str) -> float:
    """A step's first micro-batch, which also rounds the weights."""
    found = _device_work.count(QWEN[MODEL].job.but(**RECIPES[recipe]), is_ours=True)
    if found["fallbacks"] or found["ai_cpu"]:
        raise RuntimeError(f"{found['fallbacks']}, and {found['ai_cpu']} launches on the AI CPU")
    return micro_batch_ms(MODEL)(found)


def saved_mib(recipe: str) -> float:
    """What one layer keeps for its backward pass, weights apart."""
    shapes.start(ranks=1, on_launch=lambda work: None)
    guard.run_without_values()
    torch.get_device_module("npu").set_device(0)
    torch.distributed.init_process_group("hccl")
    step = Step(QWEN[MODEL].job.but(**RECIPES[recipe]))
    saved = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    layer = step.gpt.decoder.layers[1]
    layer.register_forward_pre_hook(lambda *_: hooks.__enter__())
    layer.register_forward_hook(lambda *_: hooks.__exit__())
    step.passes()
    for parameter in layer.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(saved.values()) / 2**20


class OnText(training.Trainer):
    """Predicts the next byte of the language reference that comes with Python."""

    @functools.cached_property
    def text(self) -> torch.Tensor:
        from pydoc_data.topics import topics

        return torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))

    def rows(self) -> torch.Tensor:
        length, generator = self.job.sequence + 1, torch.Generator().manual_seed(self.step)
        shape = 2, self.job.micro_batch, 1
        starts = torch.randint(len(self.text) - length, shape, generator=generator)
        return self.text[starts + torch.arange(length)]


def multiply_in_float32(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """A CPU's bf16 matmul also sums in float32, but without bf16 instructions is far slower."""
    product = torch.empty(len(a), b.shape[1], dtype=torch.promote_types(a.dtype, torch.float32))
    return torch.mm(a.to(product.dtype), b.to(product.dtype), out=product).to(a.dtype)


def losses(schedule: Schedule, name: str) -> list[float]:
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", multiply_in_float32, "CPU")
    torch.set_deterministic_debug_mode("error")
    torch.get_device_module("npu").set_device(0)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("hccl", store=store, rank=0, world_size=1)
    sizes = {"hidden_size": 128, "ffn_hidden_size": 256, "gradient_accumulation_fusion": True}
    job = training.Job(
        dtype=torch.bfloat16,
        spec="te",
        sequence=64,
        vocabulary=128,
        micro_batch=schedule.batch,
        config=sizes | RUNS[name],
        optimizer={"lr": LR, "adam_beta2": schedule.beta2},
    )
    trainer = OnText(job)
    if name == CONTROL:
        weights = trainer.gpt.state_dict()
        trainer = OnText(dataclasses.replace(job, dtype=torch.float32))
        trainer.gpt.load_state_dict(weights)
    curve = []
    for step in range(STEPS):
        for group in trainer.optimizer.param_groups:
            group["lr"] = schedule.lr(step)
        curve.append(trainer.train_step()[0])
    return curve


def each(measure: Any, recipes: list[str]) -> dict[str, Any]:
    calls = [functools.partial(measure, recipe) for recipe in recipes]
    found = {}
    for recipe, (result, log) in zip(recipes, in_forks(calls, at_once=1), strict=True):
        if result is None:
            sys.exit(f"{recipe} failed:\n{log[-4000:]}")
        found[recipe] = result
    return found


def speed(recipes: list[str]) -> bool:
    times, saved = each(roofline_ms, recipes), each(saved_mib, recipes)
    print(f"| Qwen3-8B | Micro-batch, ms | Of bf16, at most {TIME_TARGET} | A layer saves, MiB |")
    print("|---" * 4 + "|")
    for recipe in recipes:
        share = times[recipe] / times["bf16"]
        print(f"| {recipe} | {times[recipe]:.0f} | {share:.3f} | {saved[recipe]:.0f} |")
    return all(
        times[recipe] <= TIME_TARGET * times["bf16"] and saved[recipe] < saved["bf16"]
        for recipe in recipes[1:]
    )


def convergence(schedule: Schedule, names: list[str]) -> bool:
    print(f"\n| {STEPS} steps | First loss | Last {WINDOW} | Worst step, at most 1% | Mean |")
    print("|---" * 5 + "|")
    curves: dict[str, list[float]] = {}
    holds = True
    for name in names:
        curves |= each(functools.partial(losses, schedule), [name])
        curve = curves[name]
        gaps = [abs(loss / plain - 1) for loss, plain in zip(curve, curves["bf16"], strict=True)]
        ends = f"{curve[0]:.3f} | {fmean(curve[-WINDOW:]):.3f}"
        print(f"| {name} | {ends} | {max(gaps):.2%} | {fmean(gaps):.2%} |", flush=True)
        holds &= all(gap <= LOSS_TARGET for gap in gaps) != (name == FAULT)
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8", description=__doc__)
    parser.add_argument("--only", choices=["speed", "convergence"])
    parser.add_argument("--recipe", choices=[*RUNS][1:], action="append")
    parser.add_argument(
        "--rough", action="store_true", help="tiny batches, and no warm-up or decay"
    )
    args = parser.parse_args()
    names, holds = ["bf16", *(args.recipe or [*RUNS][1:])], True
    print("Counted on the emulator, at announced rates. These are not timings.\n")
    if args.only != "convergence":
        holds &= speed([name for name in names if name in RECIPES])
    if args.only != "speed":
        holds &= convergence(ROUGH if args.rough else USUAL, names)
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
