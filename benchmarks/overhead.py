"""What the adapter costs a process, beside stock torch_npu and its own transfer_to_npu.

Each sample is a new process in the contract environment, which has the real torch_npu wheel on
stand-ins for CANN. Only host work is timed, and the three sides take turns.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path
from typing import Any

SIDES = {
    "stock": None,
    "npu_adapter": "npu_adapter",
    "transfer_to_npu": "torch_npu.contrib.transfer_to_npu",
}
MEGATRON = ("megatron.core", "megatron.core.models.gpt", "megatron.core.optimizer")
IMPORT_TARGET, MEGATRON_TARGET, EMPTY_TARGET = 0.050, 1.05, 1.35


def seconds_to_import(*modules: str) -> float:
    start = time.perf_counter()
    for module in modules:
        importlib.import_module(module)
    return time.perf_counter() - start


def sample(side: str) -> dict[str, float]:
    import torch
    import torch_npu  # noqa: F401

    stock_empty, module = torch.empty, SIDES[side]
    figures = {"import": seconds_to_import(module) if module else 0.0}
    # In turns and within one process, so that both see the same machine.
    times = [
        [
            timeit.timeit("empty(2)", number=20_000, globals={"empty": f})
            for f in (stock_empty, torch.empty)
        ]
        for _ in range(15)
    ]
    stock, wrapped = map(min, zip(*times, strict=True))
    figures["empty"] = wrapped / stock
    figures["megatron"] = seconds_to_import(*MEGATRON)
    # Stock Megatron's import loads torch's compiler and ours does not, which flatters ours.
    start = time.perf_counter()
    torch.compile(lambda: None)
    figures["compiler"] = figures["megatron"] + time.perf_counter() - start
    return figures


def is_untouched() -> bool:
    import torch

    before = torch.empty
    os.environ["NPU_ADAPTER_DISABLE"] = "cuda_calls"
    adapter = importlib.import_module("npu_adapter")
    return torch.empty is before and any(p.state == "applied" for p in adapter.status())


def in_new_process(side: str) -> dict[str, float]:
    root = Path(__file__).parents[1]
    command = [str(root / "ci/contract"), "run", "2.13", "-m", __spec__.name, "--sample", side]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=1800)
    if result.returncode:
        sys.exit(f"Measuring {side} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--sample", choices=[*SIDES, "off"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.sample:
        print(json.dumps({"same": is_untouched()} if args.sample == "off" else sample(args.sample)))
        return 0

    # The first round builds the environment and warms the caches.
    rounds = [{side: in_new_process(side) for side in SIDES} for _ in range(args.rounds + 1)][1:]
    stock, ours, peer = (
        {name: statistics.median(r[side][name] for r in rounds) for name in rounds[0][side]}
        for side in SIDES
    )
    same = bool(in_new_process("off")["same"])
    rows: list[tuple[Any, ...]] = [
        (
            "import, torch_npu loaded",
            "{:.0f} ms",
            ours["import"] * 1e3,
            peer["import"] * 1e3,
            IMPORT_TARGET * 1e3,
        ),
        *(
            (
                f"{label} (stock {stock[name]:.2f} s)",
                "{:.2f}x",
                *(side[name] / stock[name] for side in (ours, peer)),
                MEGATRON_TARGET,
            )
            for name, label in (("megatron", "import Megatron"), ("compiler", "and torch.compile"))
        ),
        ("torch.empty(2)", "{:.2f}x", ours["empty"], peer["empty"], EMPTY_TARGET),
    ]
    print(f"Median of {args.rounds} processes; real torch_npu 2.13 on stand-ins for CANN\n")
    print(f"{'':34}{'npu_adapter':>13}{'transfer_to_npu':>17}{'target':>9}")
    for name, unit, own, other, target in rows:
        own_text, other_text, target_text = map(unit.format, (own, other, target))
        verdict = "met" if own <= target else "MISSED"
        print(f"{name:34}{own_text:>13}{other_text:>17}{target_text:>9}  {verdict}")
    print(f"With cuda_calls off, torch.empty is {'the same' if same else 'ANOTHER'} function.")
    return int(not same or any(own > target for _, _, own, _, target in rows))


if __name__ == "__main__":
    sys.exit(main())
