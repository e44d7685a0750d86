"""One Llama layer with the fused kernels off and on: launches, saved memory and host syncs.

Those are counted on the emulator. Where there is an NPU, two layers of Llama 3 8B are timed too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tests.support.ranks import has_npu

SHORT, LONG, LONGEST, TIMED = 512, 2048, 20480, 4096
PACKED_LAYERS = 3
MEGABYTE = 10**6

Figures = dict[str, Any]


def kernel_patches() -> list[str]:
    from npu_adapter.patching.catalogue import built_in_patches

    return [patch.name for patch in built_in_patches() if patch.operators]


def count(kernels: bool, longest: int) -> Figures:
    from benchmarks._llama import Layers, Size

    sizes = {"hidden": 64, "heads": 4, "key_heads": 2, "feed_forward": 256, "batch": 4}
    layer = Layers(Size(**sizes))
    usage = layer.usage(128)
    figures: Figures = {"launches": usage.launches, "syncs": usage.syncs.total()}
    figures |= {"short": layer.saved_bytes(SHORT), "long": layer.saved_bytes(LONG)}
    if kernels:  # Stock attention refuses packed input, and would save 40 GB at the longest.
        figures["longest"] = layer.saved_bytes(longest)
        layers = Layers(Size(**sizes, layers=PACKED_LAYERS))
        figures["packed syncs"] = layers.usage(128, packed=True).syncs.total()
    return figures


def time_steps() -> Figures:
    import torch

    from benchmarks._llama import Layers, Size

    size = Size(hidden=4096, heads=32, key_heads=8, feed_forward=14336, batch=1, layers=2)
    speed, peak = Layers(size).speed(TIMED)
    return {"speed": speed, "peak": peak, "name": torch.get_device_module("npu").get_device_name()}


def measure(what: str, kernels: bool, longest: int) -> Figures:
    """In a process of its own, since patches and the device are chosen at import."""
    env = {**os.environ, "NPU_ADAPTER_DISABLE": "" if kernels else ",".join(kernel_patches())}
    env |= {"NPU_ADAPTER_EMULATE": str(int(what == "count")), "NPU_ADAPTER_LOG": "warning"}
    if what == "count":
        env["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "figures.json")
        command = [sys.executable, "-W", "ignore", "-m", "benchmarks.kernels"]
        command += ["--longest", str(longest), "--worker", what, str(report)]
        subprocess.run(command, env=env, cwd=Path(__file__).parents[1], check=True, timeout=1500)
        return json.loads(report.read_text())


def work(what: str, report: str, longest: int) -> None:
    import npu_adapter  # noqa: F401
    from benchmarks._llama import start

    start()
    kernels = not os.environ.get("NPU_ADAPTER_DISABLE")
    figures = count(kernels, longest) if what == "count" else time_steps()
    Path(report).write_text(json.dumps(figures))


def print_counts(off: Figures, on: Figures, longest: int) -> bool:
    def both(figure: Any) -> tuple[float, float]:
        return figure(off), figure(on)

    def per_token(low: str, high: str, tokens: int) -> float:
        return (on[high] - on[low]) / tokens

    # Against the slope, since the kernel's 4 MB mask flatters a plain ratio.
    slope = per_token("long", "longest", longest - LONG) / per_token("short", "long", LONG - SHORT)
    rows: list[tuple[str, float | None, float, float]] = [
        ("Kernel launches", *both(lambda f: sum(f["launches"].values())), 55),
        (f"MB saved for backward at sequence {LONG}", *both(lambda f: f["long"] / MEGABYTE), 30),
        (f"Growth of that from {SHORT} to {LONG}", *both(lambda f: f["long"] / f["short"]), 4.2),
        (f"Bytes per further token up to {longest}, against up to {LONG}", None, slope, 1.05),
        ("Device-to-host syncs", *both(lambda f: f["syncs"]), 0),
        (f"The same for packed input, in {PACKED_LAYERS} layers", None, on["packed syncs"], 1),
    ]
    print("One Llama layer in bf16, forward and backward, counted on the emulator (not hardware)\n")
    print("| Measure | Kernels off | Kernels on | At most | Holds |\n|---|---|---|---|---|")
    for name, stock, fused, target in rows:
        before = "" if stock is None else f"{stock:.4g}"
        print(
            f"| {name} | {before} | {fused:.4g} | {target} | {'yes' if fused <= target else 'NO'} |"
        )
    print(f"\nSaved at sequence {longest}: {on['longest'] / MEGABYTE:.4g} MB")
    launches = sorted(on["launches"].items(), key=lambda entry: -entry[1])
    print("Launches with the kernels on:", ", ".join(f"{n} {name}" for name, n in launches))
    return all(fused <= target for *_, fused, target in rows)


def print_speeds(off: Figures, on: Figures) -> None:
    print(f"\nTwo layers of Llama 3 8B in bf16 at sequence {TIMED}, on {on['name']}\n")
    print("| Kernels | Tokens per second | Peak memory |\n|---|---|---|")
    for name, figures in (("off", off), ("on", on)):
        print(f"| {name} | {figures['speed']:,.0f} | {figures['peak'] / MEGABYTE:,.0f} MB |")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.add_argument("--longest", type=int, default=LONGEST, help="default: %(default)s tokens")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.longest <= LONG:
        parser.error(f"--longest must be above {LONG}")
    if args.worker:
        work(args.worker[0], args.worker[1], args.longest)
        return 0
    off, on = (measure("count", kernels, args.longest) for kernels in (False, True))
    holds = print_counts(off, on, args.longest)
    if has_npu():
        print_speeds(*(measure("time", kernels, args.longest) for kernels in (False, True)))
    else:
        print("\nNo NPU was found, so tokens per second and peak memory were not measured.")
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
