"""The share of a step's traffic that travels under a matmul, with each way to overlap.

A collective counts, whole, if a matmul that need not wait for it is launched between its start and
its wait. This is the emulator's record of the order of launches. It says that the two may run at
once on a card, and not for how long they do.
"""

import contextlib
import io
import sys
from typing import NamedTuple

import torch

from tests.support import specs
from tests.support.gpt import Job
from tests.support.overlap import share, train_each
from tests.support.ranks import has_npu, on_npu

TENSOR, EXPERTS = ("all_gather", "reduce_scatter", "all_reduce"), ("all_to_all",)


class Row(NamedTuple):
    flags: str
    job: Job
    kinds: tuple[str, ...]
    target: float = 0


def rows() -> list[Row]:
    llama = Job(spec="te", dtype=torch.bfloat16, steps=2, sequence=32)
    llama = specs.configured(llama, num_layers=4, gradient_accumulation_fusion=True)
    dense = specs.configured(
        llama.but(tp=2, batch=1),
        hidden_size=256,
        kv_channels=128,
        ffn_hidden_size=512,
        sequence_parallel=True,
    )
    fused = specs.configured(dense, tp_comm_overlap=True)
    # Eight micro-batches on each of the two ranks.
    moe = specs.configured(
        llama.but(batch=16),
        num_moe_experts=4,
        moe_router_topk=2,
        moe_token_dispatcher_type="alltoall",
        moe_grouped_gemm=True,
        expert_model_parallel_size=2,
    )
    combined = specs.configured(moe, overlap_moe_expert_parallel_comm=True)
    return [
        Row("`--sequence-parallel` alone", dense, TENSOR),
        Row("`--tp-comm-overlap`, fused", fused, TENSOR, 0.7),
        Row(
            "`--tp-comm-overlap`, in 4 pieces",
            specs.configured(fused, tp_comm_overlap_pieces=4),
            TENSOR,
            0.7,
        ),
        Row("Expert parallelism alone", moe, EXPERTS),
        Row(
            "`--moe-alltoall-overlap-comm`",
            specs.configured(moe, moe_alltoall_overlap_comm=True),
            EXPERTS,
            0.5,
        ),
        Row("`--overlap-moe-expert-parallel-comm`", combined, EXPERTS),
        Row(
            "The same, and `--delay-wgrad-compute`",
            specs.configured(combined, delay_wgrad_compute=True),
            EXPERTS,
            0.7,
        ),
    ]


def main() -> int:
    if has_npu():
        print("Only the emulator records this. On a card, use --profile.")
        return 0
    chosen = rows()
    with contextlib.redirect_stdout(io.StringIO()):  # The ranks' warnings.
        ranks = on_npu(train_each, [row.job for row in chosen], world=2, deterministic=False)
    print("One step of four layers on two emulated ranks; the lower of the ranks' shares.\n")
    print("| Flags | Collectives | Bytes under a matmul | At least |\n| --- | --- | --- | --- |")
    is_met = True
    for row, *results in zip(chosen, *ranks, strict=True):
        lowest = min(share(result["usage"], *row.kinds) for result in results)
        is_met &= lowest >= row.target
        kinds = "All of tensor parallelism" if row.kinds == TENSOR else "The experts' all-to-alls"
        target = f"{row.target:.0%}" if row.target else ""
        print(f"| {row.flags} | {kinds} | {lowest:.0%} | {target} |")
    print(f"\nTargets: {'met' if is_met else 'MISSED'}")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
