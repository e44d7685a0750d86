"""Memory and launches of the gated delta rule and Mamba-2's scan, at ten times the length.

The figures come from the emulator, and leave out the kernels' own workspace. No time is measured.
"""

import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

LENGTHS = (2048, 20480)
HEADS = 2


def delta_rule(tokens: int, leaf: Callable[..., Any]) -> Callable[[], Any]:
    """Qwen3-Next's heads."""
    from npu_adapter.ops.ssm.gated_delta_rule import chunk_gated_delta_rule

    q, k, v = (leaf(1, tokens, HEADS, 128) for _ in range(3))
    g, beta = leaf(1, tokens, HEADS), leaf(1, tokens, HEADS)
    return lambda: chunk_gated_delta_rule(q, k, v, -g, beta, use_qk_l2norm_in_kernel=True)[0]


def mamba_scan(tokens: int, leaf: Callable[..., Any]) -> Callable[[], Any]:
    """Nemotron-H's heads, with the convolution."""
    from npu_adapter.ops.ssm.mamba_scan import mamba_split_conv1d_scan_combined

    channels = HEADS * 64 + 2 * 128
    projected = leaf(1, tokens, HEADS * 64 + channels + HEADS)
    weight, bias, dt_bias, A, D = leaf(channels, 4), leaf(channels), *map(leaf, [HEADS] * 3)
    return lambda: mamba_split_conv1d_scan_combined(
        projected, weight, bias, dt_bias, -A, D, 128, headdim=64
    )


def measure(kernel: Callable[..., Any], tokens: int) -> tuple[float, float, int, int]:
    """MiB beyond the inputs, after forward and at the peak; then launches and waits."""
    import torch

    from npu_adapter import emulator

    def leaf(*shape: int) -> Any:
        return torch.rand(shape, dtype=torch.bfloat16).to("npu").requires_grad_()

    run, npu = kernel(tokens, leaf), torch.get_device_module("npu")
    before = npu.memory_allocated()
    emulator.reset_usage()
    output = run()
    kept = npu.memory_allocated() - before
    output.backward(output.detach())
    used = emulator.usage()
    peak = used.peak_memory - before
    return kept / 2**20, peak / 2**20, used.launches.total(), used.syncs.total()


def main() -> int:
    os.environ["NPU_ADAPTER_EMULATE"] = "1"
    import npu_adapter  # noqa: F401

    warnings.simplefilter("ignore")
    print(f"Forward and backward of {HEADS} heads in bf16 (emulated device)\n")
    print(f"{'':12}{'tokens':>7}{'kept, MiB':>11}{'peak, MiB':>11}{'launches':>10}{'waits':>7}")
    linear = True
    for kernel in (delta_rule, mamba_scan):
        measure(kernel, 128)  # The first call builds constants.
        short, long = (measure(kernel, tokens) for tokens in LENGTHS)
        for tokens, (kept, peak, launches, waits) in zip(LENGTHS, (short, long), strict=True):
            print(f"{kernel.__name__:12}{tokens:7}{kept:11.1f}{peak:11.1f}{launches:10}{waits:7}")
        linear &= long[1] <= short[1] * LENGTHS[1] / LENGTHS[0]
    print(f"\nTarget, at most ten times the peak memory: {'met' if linear else 'MISSED'}")
    return int(not linear)


if __name__ == "__main__":
    sys.exit(main())
