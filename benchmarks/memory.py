"""The device memory that each memory option saves, as the emulator counts it."""

import contextlib
import io
import sys
from typing import Any

import torch

from tests.support import specs
from tests.support.activations import TE, peak_of_passes
from tests.support.gpt import Job
from tests.support.optimizers import PLAIN, aware, footprint, swapping
from tests.support.ranks import has_npu, on_npu

MOMENTS = {"exp_avg_dtype": torch.bfloat16, "exp_avg_sq_dtype": torch.bfloat16}
HALF_GRADIENTS = aware(
    PLAIN.but(ddp={"grad_reduce_in_fp32": False}), main_grads_dtype=torch.bfloat16, **MOMENTS
)
#: Each job, and the bytes for each parameter that its tensors add up to.
OPTIMIZERS = {
    "None": (PLAIN, 18),
    "`--use-precision-aware-optimizer`": (aware(), 16),
    "The same, with both moments in bf16": (aware(**MOMENTS), 12),
    "The same, and gradients in bf16": (HALF_GRADIENTS, 10),
    "`--swap-optimizer`": (swapping(), 6),
}
LLAMA = specs.configured(
    TE.but(sequence=128, batch=1, vocabulary=1024),
    num_layers=8,
    hidden_size=128,
    kv_channels=32,
    ffn_hidden_size=448,
)
OFFLOAD = {
    "fine_grained_activation_offloading": True,
    "offload_modules": ["qkv_linear", "core_attn", "attn_proj"],
    "min_offloaded_tensor_size": 64,
}
ACTIVATION, NORM = {"recompute_activation_function": True}, {"recompute_norm": True}
ACTIVATIONS: dict[str, dict[str, Any]] = {
    "`--recompute-norm`": NORM,
    "`--recompute-activation-function`": ACTIVATION,
    "Offloading `qkv_linear core_attn attn_proj`": OFFLOAD,
    "All three": NORM | ACTIVATION | OFFLOAD,
}


def measure() -> tuple[list[tuple[float, float, int]], list[float]]:
    peak_of_passes(LLAMA)  # Fills the caches of attention.
    jobs: list[Job] = [specs.configured(LLAMA, **settings) for settings in ACTIVATIONS.values()]
    whole = peak_of_passes(LLAMA)
    shares = [peak_of_passes(job) / whole for job in jobs]
    return [footprint(job) for job, _ in OPTIMIZERS.values()], shares


def main() -> int:
    if has_npu():
        print("Only the emulator counts this. On a card, use --record-memory-history.")
        return 0
    with contextlib.redirect_stdout(io.StringIO()):  # The rank's warnings.
        from benchmarks.memory import measure  # A rank cannot find it in __main__.

        ((footprints, shares),) = on_npu(measure)
    is_met = all(share < 1 for share in shares)
    print("| Flags | Bytes for each parameter, at rest | More during the step |\n|---|---|---|")
    for (flags, (_, target)), found in zip(OPTIMIZERS.items(), footprints, strict=True):
        is_met &= round(found[0]) <= target
        print(f"| {flags} | {found[0]:.0f} | {found[1]:.1f} |")
    print("\n| Flags | Peak above rest, against none |\n|---|---|")
    for flags, share in zip(ACTIVATIONS, shares, strict=True):
        print(f"| {flags} | {share:.0%} |")
    print(f"\nEach option saves what it should: {'yes' if is_met else 'NO'}")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
