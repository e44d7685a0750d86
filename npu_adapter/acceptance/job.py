"""A small GPT and its training loop, for `check`, the tests and the benchmarks.

It is plain Megatron and imports nothing of the adapter: the tests load this file by its path to
train their stock reference. Subclass `Trainer` to vary a part.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

LLAMA = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
    "num_query_groups": 2,
}


@dataclass(frozen=True)
class Job:
    tp: int = 1
    pp: int = 1
    dtype: torch.dtype = torch.float32
    dropout: float = 0.0
    llama: bool = True  # Otherwise LayerNorm, GELU, biases and learned positions.
    spec: str = "local"  # Or "te".
    sequence: int = 16
    vocabulary: int = 64
    micro_batch: int = 1
    distributed_optimizer: bool = False
    seed: int = 1
    # Further keywords for TransformerConfig, DistributedDataParallelConfig and OptimizerConfig.
    config: dict[str, Any] = field(default_factory=dict)
    ddp: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)


def transformer_config(job: Job) -> Any:
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    settings = {
        "num_layers": 2,
        "hidden_size": 32,
        "ffn_hidden_size": 64,
        "num_attention_heads": 4,
        "hidden_dropout": job.dropout,
        "attention_dropout": job.dropout,
        "tensor_model_parallel_size": job.tp,
        "pipeline_model_parallel_size": job.pp,
        "params_dtype": job.dtype,
        "pipeline_dtype": job.dtype,
        "bf16": job.dtype == torch.bfloat16,
        "fp16": job.dtype == torch.float16,
    }
    kind = MLATransformerConfig if job.config.get("multi_latent_attention") else TransformerConfig
    return kind(**{**settings, **(LLAMA if job.llama else {}), **job.config})


def gpt_model(job: Job, config: Any, spec: Any, **options: Any) -> Any:
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel

    settings = {
        "pre_process": parallel_state.is_pipeline_first_stage(),
        "post_process": parallel_state.is_pipeline_last_stage(),
        "position_embedding_type": "rope" if job.llama else "learned_absolute",
    }
    return GPTModel(config, spec, job.vocabulary, job.sequence, **{**settings, **options})


def checkpoint_metadata() -> dict[str, Any]:
    from megatron.core import parallel_state

    return {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}


class Trainer:
    device: Any = "npu"

    def __init__(self, job: Job) -> None:
        self.job, self.step = job, 0
        self.config = transformer_config(job)
        self.start()
        self.gpt = self.place(self.build_gpt())
        self.model = self.distribute(self.gpt)
        self.optimizer = self.build_optimizer()

    def start(self) -> None:
        """The trainers of one process share the groups of the first."""
        from megatron.core import parallel_state, tensor_parallel

        if not parallel_state.model_parallel_is_initialized():
            parallel_state.initialize_model_parallel(self.job.tp, self.job.pp)
        torch.manual_seed(self.job.seed)
        tensor_parallel.model_parallel_cuda_manual_seed(self.job.seed)

    def layer_spec(self) -> Any:
        from megatron.core.models.gpt import gpt_layer_specs as specs

        options = {
            "num_experts": self.config.num_moe_experts,
            "moe_grouped_gemm": self.config.moe_grouped_gemm,
            "qk_layernorm": self.config.qk_layernorm,
        }
        if self.job.spec == "te":
            return specs.get_gpt_layer_with_transformer_engine_spec(**options)
        return specs.get_gpt_layer_local_spec(normalization=self.config.normalization, **options)

    def build_gpt(self) -> Any:
        return gpt_model(self.job, self.config, self.layer_spec())

    def place(self, gpt: Any) -> Any:
        return gpt.to(self.device)

    def distribute(self, module: Any) -> Any:
        from megatron.core import distributed
        from megatron.core.transformer.module import Float16Module

        if self.job.dtype != torch.float32:
            module = Float16Module(self.config, module)
        settings = {
            "grad_reduce_in_fp32": self.job.dtype != torch.float16,
            "use_distributed_optimizer": self.job.distributed_optimizer,
        }
        self.ddp_config = distributed.DistributedDataParallelConfig(**settings | self.job.ddp)
        model = distributed.DistributedDataParallel(self.config, self.ddp_config, module)
        self.config.finalize_model_grads_func = distributed.finalize_model_grads
        if self.ddp_config.overlap_grad_reduce:
            self.config.no_sync_func = model.no_sync
        return model

    def build_optimizer(self) -> Any:
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

        settings = {
            "lr": 3e-3,
            "min_lr": 0.0,
            "bf16": self.config.bf16,
            "fp16": self.config.fp16,
            "params_dtype": self.job.dtype,
            "initial_loss_scale": 2.0**10,
            "use_distributed_optimizer": self.job.distributed_optimizer,
            **self.job.optimizer,
        }
        optimizer = get_megatron_optimizer(OptimizerConfig(**settings), [self.model])
        self.config.grad_scale_func = optimizer.scale_loss
        return optimizer

    def rows(self) -> Tensor:
        """Tokens for even ranks and for odd ones, so that a reference costs the same for any."""
        shape = 2, self.job.micro_batch, self.job.sequence + 1
        generator = torch.Generator().manual_seed(self.step)
        return torch.randint(self.job.vocabulary, shape, generator=generator)

    def micro_batches(self) -> list[Tensor]:
        return [self.rows()[dist.get_rank() % 2].to(self.device)]

    def model_inputs(self, rows: Tensor) -> dict[str, Any]:
        length = self.job.sequence
        future = torch.ones(length, length, dtype=torch.bool, device=self.device).triu(1)
        return {
            "input_ids": rows[:, :-1].contiguous(),
            "position_ids": torch.arange(length, device=self.device).expand(len(rows), -1),
            "attention_mask": future[None, None],
            "labels": rows[:, 1:].contiguous(),
        }

    def loss(self, token_losses: Tensor) -> tuple[Any, ...]:
        mean = token_losses.float().mean()
        return mean, {"loss": mean.detach().clone()}

    def passes(self) -> list[dict[str, Tensor]]:
        """Forward and backward. On the last stage, return what `loss` reported each time."""
        from megatron.core.pipeline_parallel import get_forward_backward_func

        def forward(rows: Any, model: Any) -> tuple[Tensor, Any]:
            return model(**self.model_inputs(next(rows))), self.loss

        batches = self.micro_batches()
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(batches),
            model=[self.model],
            num_microbatches=len(batches),
            seq_length=self.job.sequence,
            micro_batch_size=self.job.micro_batch,
            forward_only=False,
        )

    def forward_backward(self) -> float:
        return fmean(report["loss"].item() for report in self.passes())

    def train_step(self) -> tuple[float, float | None]:
        """Return the loss, and the norm of the gradient over all ranks."""
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        loss = self.forward_backward()
        _, grad_norm, _ = self.optimizer.step()
        self.step += 1
        return loss, None if grad_norm is None else float(grad_norm)

    # Checkpoints, in Megatron's torch_dist format. `sharding` is the distributed optimizer's.

    def sharded_state(self, sharding: str | None = None, is_loading: bool = False) -> Any:
        from megatron.core import package_info
        from megatron.core.dist_checkpointing.mapping import ShardedObject
        from megatron.core.tensor_parallel import get_cuda_rng_tracker, random

        metadata = checkpoint_metadata()
        state = {"model": self.gpt.sharded_state_dict(metadata=metadata)}
        options: dict[str, Any] = {"is_loading": is_loading}
        inner = getattr(self.optimizer, "chained_optimizers", [self.optimizer])[0]
        if "metadata" in inspect.signature(inner.sharded_state_dict).parameters:
            usual = "fully_reshardable" if package_info.MINOR >= 15 else "fully_sharded_model_space"
            options["metadata"] = {**metadata, "distrib_optim_sharding_type": sharding or usual}
        elif sharding:
            options["sharding_type"] = sharding
        state["optimizer"] = self.optimizer.sharded_state_dict(state["model"], **options)
        if self.job.dropout:
            rng = random._get_cuda_rng_state(), get_cuda_rng_tracker().get_states()
            state["rng"] = ShardedObject("rng", rng, (dist.get_world_size(),), (dist.get_rank(),))
        return {**state, "step": self.step}

    def save(self, folder: str | Path, sharding: str | None = None, **options: Any) -> Any:
        from megatron.core import dist_checkpointing

        if self.ddp_config.overlap_param_gather:
            self.model.start_param_sync(force_sync=True)
        Path(folder).mkdir(parents=True, exist_ok=True)
        dist.barrier()
        return dist_checkpointing.save(self.sharded_state(sharding), str(folder), **options)

    def load(self, folder: str | Path, sharding: str | None = None) -> None:
        from megatron.core import dist_checkpointing
        from megatron.core.tensor_parallel import get_cuda_rng_tracker, random

        state = dist_checkpointing.load(self.sharded_state(sharding, is_loading=True), str(folder))
        self.gpt.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.job.dropout:
            random._set_cuda_rng_state(state["rng"][0])
            get_cuda_rng_tracker().set_states(state["rng"][1])
        self.step = state["step"]
