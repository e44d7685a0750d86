"""A tiny GPT and its training loop, in plain Megatron, for either side and any layout.

Weights and data depend on neither the layout nor the device, so the losses of any `Job` can be
compared with those of the same job on one reference rank. Subclass `Trainer` to vary a part.
"""

import dataclasses
import inspect
import zlib
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support.rank import device, megatron_release

LLAMA = {
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
    "num_query_groups": 2,
}


@dataclasses.dataclass(frozen=True)
class Job:
    tp: int = 1
    pp: int = 1
    dtype: torch.dtype = torch.float32
    dropout: float = 0.0
    steps: int = 4
    llama: bool = True  # Otherwise LayerNorm, GELU, biases and learned positions.
    spec: str = "local"  # Or "te".
    sequence: int = 16
    vocabulary: int = 64
    batch: int = 4
    micro_batch: int = 1
    distributed_optimizer: bool = False
    # Further keywords for TransformerConfig, DistributedDataParallelConfig, OptimizerConfig, and
    # initialize_model_parallel.
    config: dict = dataclasses.field(default_factory=dict)
    ddp: dict = dataclasses.field(default_factory=dict)
    optimizer: dict = dataclasses.field(default_factory=dict)
    groups: dict = dataclasses.field(default_factory=dict)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)


def train(job):
    """Return the losses and gradient norms of `job.steps` steps."""
    return Trainer(job).run(job.steps)


def transformer_config(job):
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


def start_megatron(tp=1, pp=1, **groups):
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(tp, pp, distributed_timeout_minutes=4, **groups)
    torch.manual_seed(1)
    tensor_parallel.model_parallel_cuda_manual_seed(1)


def fill_weights(model):
    """Give each weight values that depend only on its key and position in a checkpoint."""
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    for entry in nested_values(model.sharded_state_dict(metadata=checkpoint_metadata())):
        if isinstance(entry, ShardedTensorFactory):
            parts = dict_list_map_outplace(values_of, entry.build())
            entry.data.detach().copy_(entry.merge_fn(parts))
        elif isinstance(entry, ShardedTensor) and entry.data.is_floating_point():
            entry.data.detach().copy_(values_of(entry))


def values_of(shard):
    # Before experts, the two layer specs store this one norm under different keys.
    key = shard.key.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    whole = torch.randn(shard.global_shape, generator=generator) * 0.1
    if "norm" in shard.key and shard.key.endswith("weight"):
        whole += 1
    sizes = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
    part = whole[tuple(slice(o, o + n) for o, n in zip(shard.global_offset, sizes, strict=True))]
    return part.reshape(shard.local_shape)


def checkpoint_metadata():
    from megatron.core import parallel_state

    return {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}


class Trainer:
    def __init__(self, job):
        self.job, self.step = job, 0
        self.config = transformer_config(job)
        start_megatron(
            job.tp,
            job.pp,
            context_parallel_size=self.config.context_parallel_size,
            expert_model_parallel_size=self.config.expert_model_parallel_size,
            **job.groups,
        )
        self.gpt = self.build_gpt().to(device())
        fill_weights(self.gpt)
        self.model = self.distribute(self.gpt)
        self.optimizer = self.build_optimizer()

    def layer_spec(self):
        from megatron.core.models.gpt import gpt_layer_specs as specs

        config = self.config
        options = {
            "num_experts": config.num_moe_experts,
            "moe_grouped_gemm": config.moe_grouped_gemm,
            "qk_layernorm": config.qk_layernorm,
        }
        if self.job.spec == "te":
            return specs.get_gpt_layer_with_transformer_engine_spec(**options)
        return specs.get_gpt_layer_local_spec(normalization=config.normalization, **options)

    def build_gpt(self):
        from megatron.core import parallel_state
        from megatron.core.models.gpt import GPTModel

        return GPTModel(
            self.config,
            self.layer_spec(),
            vocab_size=self.job.vocabulary,
            max_sequence_length=self.job.sequence,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            position_embedding_type="rope" if self.job.llama else "learned_absolute",
        )

    def distribute(self, module):
        from megatron.core import distributed
        from megatron.core.transformer.module import Float16Module

        if self.job.dtype != torch.float32:
            module = Float16Module(self.config, module)
        settings = {
            "grad_reduce_in_fp32": self.job.dtype != torch.float16,
            "use_distributed_optimizer": self.job.distributed_optimizer,
            **self.job.ddp,
        }
        self.ddp_config = distributed.DistributedDataParallelConfig(**settings)
        model = distributed.DistributedDataParallel(self.config, self.ddp_config, module)
        self.config.finalize_model_grads_func = distributed.finalize_model_grads
        if self.ddp_config.overlap_grad_reduce:
            self.config.no_sync_func = model.no_sync
        return model

    def build_optimizer(self):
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

    def micro_batches(self):
        """This rank's share of the step's batch. Each row counts upwards, so it can be learnt."""
        from megatron.core import parallel_state

        job = self.job
        generator = torch.Generator().manual_seed(self.step)
        starts = torch.randint(job.vocabulary, (job.batch, 1), generator=generator)
        rows = (starts + torch.arange(job.sequence + 1)) % job.vocabulary
        replicas = parallel_state.get_data_parallel_world_size()
        share = rows.chunk(replicas)[parallel_state.get_data_parallel_rank()]
        return share.to(device()).split(job.micro_batch)

    def model_inputs(self, rows):
        length = self.job.sequence
        future = torch.ones(length, length, dtype=torch.bool, device=device()).triu(1)
        return {
            "input_ids": rows[:, :-1].contiguous(),
            "position_ids": torch.arange(length, device=device()).expand(len(rows), -1),
            "attention_mask": future[None, None],
            "labels": rows[:, 1:].contiguous(),
        }

    def loss(self, token_losses):
        mean = token_losses.float().mean()
        return mean, {"loss": mean.detach().clone()}

    def forward_backward(self):
        from megatron.core.pipeline_parallel import get_forward_backward_func

        batches = self.micro_batches()
        reports = get_forward_backward_func()(
            forward_step_func=lambda rows, model: (
                model(**self.model_inputs(next(rows))),
                self.loss,
            ),
            data_iterator=iter(batches),
            model=[self.model],
            num_microbatches=len(batches),
            seq_length=self.job.sequence,
            micro_batch_size=self.job.micro_batch,
            forward_only=False,
        )
        # Only the last stage has losses, and every rank is to return their mean.
        losses = [report["loss"].item() for report in reports]
        total = torch.tensor([sum(losses), len(losses)], dtype=torch.float32, device=device())
        dist.all_reduce(total)
        return (total[0] / total[1]).item()

    def train_step(self):
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        loss = self.forward_backward()
        _, grad_norm, _ = self.optimizer.step()
        self.step += 1
        return loss, None if grad_norm is None else float(grad_norm)

    def run(self, steps):
        losses, grad_norms = zip(*(self.train_step() for _ in range(steps)), strict=True)
        return {"losses": list(losses), "grad_norms": list(grad_norms)}

    # Checkpoints, in Megatron's torch_dist format.

    def sharded_state(self, sharding=None, is_loading=False):
        from megatron.core.dist_checkpointing.mapping import ShardedObject
        from megatron.core.tensor_parallel import get_cuda_rng_tracker, random

        metadata = checkpoint_metadata()
        state = {"model": self.gpt.sharded_state_dict(metadata=metadata)}
        options = {"is_loading": is_loading}
        inner = getattr(self.optimizer, "chained_optimizers", [self.optimizer])[0]
        if "metadata" in inspect.signature(inner.sharded_state_dict).parameters:
            default = "fully_reshardable" if megatron_release() >= (0, 15) else None
            chosen = sharding or default or "fully_sharded_model_space"
            options["metadata"] = {**metadata, "distrib_optim_sharding_type": chosen}
        elif sharding:
            options["sharding_type"] = sharding
        state["optimizer"] = self.optimizer.sharded_state_dict(state["model"], **options)
        if self.job.dropout:
            rng = random._get_cuda_rng_state(), get_cuda_rng_tracker().get_states()
            state["rng"] = ShardedObject("rng", rng, (dist.get_world_size(),), (dist.get_rank(),))
        return {**state, "step": self.step}

    def save(self, folder, sharding=None, **options):
        from megatron.core import dist_checkpointing

        if self.ddp_config.overlap_param_gather:
            self.model.start_param_sync(force_sync=True)
        Path(folder).mkdir(parents=True, exist_ok=True)
        dist.barrier()
        return dist_checkpointing.save(self.sharded_state(sharding), str(folder), **options)

    def load(self, folder, sharding=None):
        from megatron.core import dist_checkpointing
        from megatron.core.tensor_parallel import get_cuda_rng_tracker, random

        state = dist_checkpointing.load(self.sharded_state(sharding, is_loading=True), str(folder))
        self.gpt.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.job.dropout:
            random._set_cuda_rng_state(state["rng"][0])
            get_cuda_rng_tracker().set_states(state["rng"][1])
        self.step = state["step"]
