"""Trains a small Llama-style GPT on the bytes of a text file. Start it with torchrun.

This is plain Megatron code, written for CUDA and megatron-core 0.15 or later. The first import is
all that it needs for an NPU.
"""

import npu_adapter  # noqa: F401  # isort: skip

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

SEQUENCE = 64
MICRO_BATCH = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="the file to train on")
    parser.add_argument("--steps", type=int, default=60, help="the step to stop after")
    parser.add_argument("--tensor-parallel", type=int, default=1, help="ranks that share a layer")
    parser.add_argument("--save", type=Path, help="a new folder for the checkpoint")
    parser.add_argument("--save-step", type=int, help="the step to save after (default: the last)")
    parser.add_argument("--load", type=Path, help="a checkpoint to resume from")
    parser.add_argument("--losses", type=Path, help="a JSON file for the loss of each step")
    parser.add_argument(
        "--deterministic", action="store_true", help="repeat and resume bit for bit, more slowly"
    )
    args = parser.parse_args()
    if not args.text.is_file() or args.text.stat().st_size <= SEQUENCE:
        parser.error(f"--text {args.text}: give a file of more than {SEQUENCE} bytes")
    if args.save and args.save.exists() and any(args.save.iterdir()):
        parser.error(f"--save {args.save} is not empty: give a new folder")
    if args.save_step is None:
        args.save_step = args.steps
    if args.save and not 1 <= args.save_step <= args.steps:
        parser.error(f"--save-step must be between 1 and --steps ({args.steps})")
    return args


def build_model(tensor_parallel_size: int) -> Any:
    config = TransformerConfig(
        num_layers=2,
        hidden_size=96,
        ffn_hidden_size=256,
        num_attention_heads=4,
        num_query_groups=2,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.1,
        attention_dropout=0.1,
        tensor_model_parallel_size=tensor_parallel_size,
        sequence_parallel=tensor_parallel_size > 1,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        vocab_size=256,
        max_sequence_length=SEQUENCE,
        position_embedding_type="rope",
    ).cuda()
    ddp_config = DistributedDataParallelConfig(use_distributed_optimizer=True)
    return DistributedDataParallel(config, ddp_config, model)


def batches(text: torch.Tensor, step: int) -> Iterator[torch.Tensor]:
    """A batch depends on the step alone, so a resumed run sees the same data."""
    replicas = parallel_state.get_data_parallel_world_size()
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - SEQUENCE, (replicas, MICRO_BATCH, 1), generator=generator)
    own = starts[parallel_state.get_data_parallel_rank()]
    yield text[own + torch.arange(SEQUENCE + 1)].long().cuda()


def forward_step(data: Iterator[torch.Tensor], model: Any) -> tuple[torch.Tensor, Any]:
    def mean_loss(token_losses: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        loss = token_losses.mean()
        return loss, {"loss": loss.detach().clone()}

    rows = next(data)
    positions = torch.arange(SEQUENCE, device="cuda").expand(MICRO_BATCH, -1)
    return model(rows[:, :-1], positions, attention_mask=None, labels=rows[:, 1:]), mean_loss


def train_step(model: Any, optimizer: Any, data: Iterator[torch.Tensor]) -> float:
    model.zero_grad_buffer()
    optimizer.zero_grad()
    (report,) = get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=data,
        model=model,
        num_microbatches=1,
        seq_length=SEQUENCE,
        micro_batch_size=MICRO_BATCH,
        forward_only=False,
    )
    optimizer.step()
    dist.all_reduce(report["loss"])
    return report["loss"].item() / dist.get_world_size()


def checkpoint(model: Any, optimizer: Any, step: int, is_loading: bool = False) -> dict[str, Any]:
    metadata = {
        "distrib_optim_sharding_type": "dp_reshardable",
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }
    weights = model.module.sharded_state_dict(metadata=metadata)
    rng = torch.cuda.get_rng_state(), tensor_parallel.get_cuda_rng_tracker().get_states()
    return {
        "model": weights,
        "optimizer": optimizer.sharded_state_dict(
            weights, is_loading=is_loading, metadata=metadata
        ),
        "rng": ShardedObject("rng", rng, (dist.get_world_size(),), (dist.get_rank(),)),
        "step": step,
    }


def resume(model: Any, optimizer: Any, folder: Path) -> int:
    state = dist_checkpointing.load(checkpoint(model, optimizer, 0, is_loading=True), str(folder))
    model.module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    torch.cuda.set_rng_state(state["rng"][0])
    tensor_parallel.get_cuda_rng_tracker().set_states(state["rng"][1])
    return state["step"]


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def main() -> None:
    args = parse_arguments()
    text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8)
    if args.deterministic:
        os.environ.update(HCCL_DETERMINISTIC="true", CUBLAS_WORKSPACE_CONFIG=":4096:8")
        torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    parallel_state.initialize_model_parallel(args.tensor_parallel)
    torch.manual_seed(1234)
    tensor_parallel.model_parallel_cuda_manual_seed(1234)

    model = build_model(args.tensor_parallel)
    optimizer_config = OptimizerConfig(lr=3e-3, min_lr=0.0, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(optimizer_config, [model])
    done = resume(model, optimizer, args.load) if args.load else 0
    report(f"{dist.get_world_size()} ranks on {next(model.parameters()).device.type}")

    losses = {}
    for step in range(done + 1, args.steps + 1):
        losses[step] = train_step(model, optimizer, batches(text, step))
        if step % 5 == 0 or step == done + 1:
            report(f"step {step:3}/{args.steps}  loss {losses[step]:.6f}")
        if args.save and step == args.save_step:
            args.save.mkdir(parents=True, exist_ok=True)
            dist_checkpointing.save(checkpoint(model, optimizer, step), str(args.save))
            report(f"saved step {step} to {args.save}")
    if args.losses and dist.get_rank() == 0:
        args.losses.write_text(json.dumps(losses))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
