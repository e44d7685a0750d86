"""Trains a small Hugging Face Llama under FSDP2, and compares its losses with an unsharded copy's.

    torchrun --nproc-per-node 4 examples/fsdp2_llama.py --tensor 2        # FSDP 2 x TP 2
    torchrun --nproc-per-node 4 examples/fsdp2_llama.py --replicate 2     # HSDP 2 x 2

Without a card, put NPU_ADAPTER_EMULATE=1 in front.
"""

import npu_adapter  # noqa: F401  # isort: skip

import argparse
import copy
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch_npu
from torch.distributed.device_mesh import DeviceMesh
from transformers import LlamaConfig, LlamaForCausalLM

from npu_adapter import parallel

VOCABULARY, SEQUENCE, BATCH, TOLERANCE = 128, 32, 8, 1e-4


def batch_of(step: int) -> torch.Tensor:
    """Rows that count upwards, which a model can learn."""
    starts = torch.randint(VOCABULARY, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return ((starts + torch.arange(SEQUENCE)) % VOCABULARY).to("npu")


def train_sharded(model: torch.nn.Module, mesh: DeviceMesh, steps: int) -> list[float]:
    parallel.parallelize(model, mesh, sequence_parallel=True, activation_checkpointing="selective")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    share, shares = parallel.data_share(mesh)
    losses = []
    for step in range(steps):
        tokens = batch_of(step).chunk(shares)[share]
        batch = {"input_ids": tokens, "labels": tokens}
        with parallel.training_context(model, mesh, batch, loss_parallel=True) as part:
            loss = model(**part).loss
            loss.backward()
        parallel.clip_grad_norm_(model.parameters(), 1.0, mesh)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(parallel.average_loss(loss, mesh).item())
    return losses


def train_unsharded(model: torch.nn.Module, steps: int) -> list[float]:
    optimizer = torch.optim.AdamW(model.to("npu").parameters(), lr=3e-3)
    losses = []
    for step in range(steps):
        tokens = batch_of(step)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def compare(steps: int, **sizes: Any) -> list[tuple[float, float]]:
    """Return each step's sharded and unsharded loss on rank 0, and nothing on the others."""
    mesh = parallel.build_mesh(**sizes)
    if BATCH % parallel.data_share(mesh)[1]:
        sys.exit(f"The data-parallel ranks must divide the batch of {BATCH}.")
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    whole = copy.deepcopy(model)
    sharded = train_sharded(model, mesh, steps)
    return [] if dist.get_rank() else list(zip(sharded, train_unsharded(whole, steps), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for size in ("replicate", "context", "tensor"):
        parser.add_argument(f"--{size}", type=int, default=1)
    parser.add_argument("--steps", type=int, default=8)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun; see --help")
    torch_npu.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    try:
        losses = compare(**vars(options))
    finally:
        parallel.shutdown()
    for step, (sharded, whole) in enumerate(losses, 1):
        print(f"step {step}: sharded {sharded:.6f}, unsharded {whole:.6f}")
    if not all(abs(sharded - whole) <= TOLERANCE for sharded, whole in losses):
        sys.exit(f"FAILED: the losses differ by more than {TOLERANCE}.")
    if losses:
        print(f"The largest difference is {max(abs(a - b) for a, b in losses):.1e}.")


if __name__ == "__main__":
    main()
