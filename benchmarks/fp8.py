"""FP8 against bf16 on an emulated A5: Qwen3-8B by the roofline, and a small model's losses.

Nothing is timed. The roofline is that of npu-adapter plan, at the A5's announced rates.
"""

import argparse
import functools
import os
import sys
from statistics import fmean
from typing import Any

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
STEPS, WINDOW = 300, 10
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


def losses(recipe: str) -> list[float]:
    torch.get_device_module("npu").set_device(0)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("hccl", store=store, rank=0, world_size=1)
    sizes = {"hidden_size": 128, "ffn_hidden_size": 256, "gradient_accumulation_fusion": True}
    job = training.Job(
        dtype=torch.bfloat16,
        spec="te",
        sequence=64,
        vocabulary=128,
        micro_batch=4,
        config=sizes | RECIPES[recipe],
        optimizer={"lr": 5e-4},
    )
    trainer = OnText(job)
    return [trainer.train_step()[0] for _ in range(STEPS)]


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


def convergence(recipes: list[str]) -> bool:
    curves, holds = each(losses, recipes), True
    print(f"\n| {STEPS} steps | First loss | Last {WINDOW} | Worst step, at most 1% | Mean |")
    print("|---" * 5 + "|")
    for recipe, curve in curves.items():
        gaps = [abs(loss / plain - 1) for loss, plain in zip(curve, curves["bf16"], strict=True)]
        ends = f"{curve[0]:.3f} | {fmean(curve[-WINDOW:]):.3f}"
        print(f"| {recipe} | {ends} | {max(gaps):.2%} | {fmean(gaps):.2%} |")
        holds &= all(gap <= LOSS_TARGET for gap in gaps)
    return holds


def main() -> int:
    parts = {"speed": speed, "convergence": convergence}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fp8", description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--recipe", choices=[*RECIPES][1:], action="append")
    args = parser.parse_args()
    recipes = ["bf16", *(args.recipe or [*RECIPES][1:])]
    print("Counted on the emulator, at announced rates. These are not timings.\n")
    verdicts = [part(recipes) for name, part in parts.items() if args.only in (None, name)]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
