"""A whole training step of Qwen3-8B and Qwen3-30B-A3B: counts on the emulator, and a roofline.

Nothing is timed. Given a checkout of MindSpeed r0.16, the same steps run under it too.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks._qwen import MODELS

FLOPS, BANDWIDTH = 315e12, 1.4e12
#: What each model's sizes are divided by. It also runs at half of that size.
SHRINK = {"dense": 32, "moe": 16}
#: The model and the ranks of each launch. Two ranks share the experts.
LAUNCHES = ("dense", 1), ("moe", 1), ("moe", 2)
#: MindSpeed's best: its flags, the layer spec, and further fields of the config.
MINDSPEED: dict[str, tuple[str, str, dict[str, Any]]] = {
    "dense": ("", "te", {}),
    "moe": (
        "--moe-grouped-gemm --moe-token-dispatcher-type alltoall --moe-permute-fusion "
        "--gemm-gradient-accumulation-fusion",
        "local",
        {"moe_permute_fusion": True},
    ),
}

Figures = dict[str, float]


@contextlib.contextmanager
def routes_of_full_size(shrink: int) -> Iterator[None]:
    """Shrink the sizes at which the adapter changes its route, as the model's are shrunk."""
    from npu_adapter.mcore.te import experts
    from npu_adapter.ops import grad_accumulation

    widths = {name: getattr(grad_accumulation, name) // shrink for name in ("_WIDEST", "_PIECE")}
    with (
        mock.patch.multiple(grad_accumulation, **widths),
        mock.patch.object(experts, "_WORTH_A_LAUNCH", experts._WORTH_A_LAUNCH // shrink**2),
    ):
        yield


def count(name: str, shrink: int, spec: str, is_ours: bool, **options: Any) -> Figures:
    """A layer's counts are those of a model with two layers, less those of a model with one."""
    from benchmarks._qwen_step import Step

    model = MODELS[name]

    def counts(layers: int, by: int, joined: int = 1) -> Figures:
        with routes_of_full_size(by) if is_ours else contextlib.nullcontext():
            return Step(model, layers, by, spec, joined, **options).counts()

    # The larger first, since Megatron sizes its record of auxiliary losses only once.
    (two, one), (small_two, small_one) = (
        [counts(layers, by) for layers in (2, 1)] for by in (shrink, 2 * shrink)
    )

    def at_full_size(large: float, small: float) -> float:
        """Matrices grow with the square of the size, and a few numbers a token in proportion."""
        square = 2 * large - 4 * small
        return square * shrink**2 + (large - square) * shrink

    layer = at_full_size(two["bytes"] - one["bytes"], small_two["bytes"] - small_one["bytes"])
    passes = at_full_size(one["bytes"], small_one["bytes"]) + (model.layers - 1) * layer
    optimizer = (two["upkeep"] + two["stepping"]) * model.parameters / model.batch
    peak = 0.0
    if name == "dense":
        # A peak cannot be extrapolated. With few heads, nearly all of it grows with the square.
        peak = counts(2, shrink, model.key_heads // 2)["peak"]
    return {
        **two,
        **{key: two[key] - one[key] for key in ("launches", "waits")},
        "peak": peak * shrink**2 / 1e9,
        "roofline": (model.flops / FLOPS + (passes + optimizer) / BANDWIDTH) * 1000,
    }


def work(name: str, rank: int, ranks: int, folder: Path, checkout: str | None) -> None:
    flags, spec, options = MINDSPEED[name] if checkout else ("", "te", {})
    if checkout:
        from benchmarks import _mindspeed

        _mindspeed.start(checkout, flags)
    else:
        import npu_adapter  # noqa: F401
    from datetime import timedelta

    import torch
    from megatron.core import parallel_state

    torch.get_device_module("npu").set_device(rank)
    store = torch.distributed.FileStore(str(folder / "store"), ranks)
    torch.distributed.init_process_group(
        "hccl", store=store, rank=rank, world_size=ranks, timeout=timedelta(minutes=5)
    )
    parallel_state.initialize_model_parallel(expert_model_parallel_size=ranks)
    figures = count(name, SHRINK[name], spec, not checkout, **options)
    (folder / f"{rank}.json").write_text(json.dumps(figures))
    torch.distributed.destroy_process_group()


def measure(name: str, ranks: int, checkout: Path | None) -> Figures:
    """The mean over ranks, each a process of its own, since patches are chosen at import."""
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    # The first steps stand for later ones, in which the guard has met every kind of routed batch.
    ours = {"NPU_ADAPTER_EMULATE": "1", "NPU_ADAPTER_DISABLE": "kernel_guard"}
    env |= {"NPU_ADAPTER": "0"} if checkout else ours
    command = [sys.executable, "-W", "ignore", "-m", "benchmarks.step"]
    command += ["--mindspeed", str(checkout or "")]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("a+") as log:
        how: dict[str, Any] = {"cwd": Path(__file__).parents[1], "stdout": log, "stderr": log}
        workers = [
            subprocess.Popen(
                [*command, "--worker", name, str(rank), str(ranks), folder], env=env, **how
            )
            for rank in range(ranks)
        ]
        try:
            if any(worker.wait(900) for worker in workers):
                log.seek(0)
                who = f"MindSpeed of {checkout}" if checkout else "npu_adapter"
                sys.exit(f"{log.read()[-4000:]}\nThe {name} step failed under {who}.")
        finally:
            for worker in workers:
                worker.kill()
        found = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    return {key: statistics.mean(figures[key] for figures in found) for key in found[0]}


def rows(dense: Figures, moe: Figures, shared: Figures) -> list[tuple[str, float, float | None]]:
    """Each measure, its value as it is printed, and its target."""
    small, large = (f"{MODELS[name].flops / FLOPS * 1000:.0f}" for name in ("dense", "moe"))
    return [
        (f"Qwen3-8B micro-batch, roofline in ms (matmuls: {small})", round(dense["roofline"]), 722),
        (f"Qwen3-30B-A3B under expert parallelism ({large})", round(shared["roofline"]), 455),
        ("The same with all experts on the rank", round(moe["roofline"]), None),
        ("Launches of a dense layer", math.ceil(dense["launches"]), 43),
        ("Launches of an MoE layer", math.ceil(moe["launches"]), 110),
        ("The same under expert parallelism", math.ceil(shared["launches"]), None),
        ("Host waits and blocking copies in an MoE layer", max(moe["waits"], shared["waits"]), 1),
        ("Launches on the AI CPU in a micro-batch", max(dense["ai_cpu"], shared["ai_cpu"]), 0),
        ("Bytes moved for each logit by the loss", round(dense["per_logit"]), 42),
        ("Bytes moved for each parameter by the optimizer", round(dense["stepping"]), 46),
        ("Its temporary bytes for each parameter", round(dense["temporary"], 1), 0),
        ("Peak above rest in GB, dense, two layers", round(dense["peak"], 2), 4.0),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    parser.add_argument(
        "--mindspeed",
        default=os.environ.get("MINDSPEED"),
        metavar="FOLDER",
        help="a checkout of MindSpeed r0.16 (default: $MINDSPEED)",
    )
    parser.add_argument("--worker", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        name, rank, ranks, folder = args.worker
        work(name, int(rank), int(ranks), Path(folder), args.mindspeed)
        return 0
    checkout = Path(args.mindspeed).resolve() if args.mindspeed else None
    if checkout and not (checkout / "mindspeed/megatron_adaptor.py").is_file():
        parser.error(f"{checkout} is not MindSpeed's top folder: it has no mindspeed package.")

    sides = {"npu_adapter": None, **({"MindSpeed": checkout} if checkout else {})}
    found = [[measure(*launch, side) for launch in LAUNCHES] for side in sides.values()]
    print("One training step, counted on the emulator. The times are a roofline, not timings.\n")
    print(f"| Measure | {' | '.join(sides)} | At most | Holds |\n{'|---' * (len(sides) + 3)}|")
    holds = True
    for row in zip(*(rows(*figures) for figures in found), strict=True):
        measured, ours, target = row[0]
        values = " | ".join(f"{value:g}" for _, value, _ in row)
        is_met = target is None or ours <= target
        verdict = " |" if target is None else f"{target:g} | {'yes' if is_met else 'NO'}"
        print(f"| {measured} | {values} | {verdict} |")
        holds &= is_met
    for side, figures in zip(sides, found, strict=True):
        losses = ", ".join(f"{launch['loss']:.4f}" for launch in figures)
        print(f"\nThe third step's losses under {side}: {losses}", end="")
    print("" if checkout else "\nTo run MindSpeed too, set MINDSPEED to a checkout of r0.16.")
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
