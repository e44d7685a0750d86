"""A small Llama in bf16 on Megatron's distributed optimizer, data parallel over all ranks."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from npu_adapter.acceptance import plain
from npu_adapter.acceptance.comparison import close, margin
from npu_adapter.acceptance.definition import check, expect
from npu_adapter.acceptance.kernels.norm import EPS, plain_rms_norm
from npu_adapter.acceptance.kernels.rope import plain_rotate
from npu_adapter.acceptance.kernels.swiglu import plain_swiglu
from npu_adapter.forwarding import rng
from npu_adapter.patching.releases import find_megatron

_LAYERS, _HEADS, _GROUPS, _WIDTH = 2, 4, 2, 32
_VOCABULARY, _SEQUENCE = 128, 32
_STEPS = 2
# Relative to the scratch folder, in which the worker runs.
_CHECKPOINT = Path("checkpoint")
_SUSPECTS = (
    "Mend any failure above first. Then find the patch to turn off by naming these in "
    "NPU_ADAPTER_DISABLE, one at a time: {}."
)
_RESUME_CURE = _SUSPECTS.format("checkpoint_preload, checkpoint_load, optimizer_step, attention")


class _Run:
    def __init__(self, dropout: float, seed: int) -> None:
        from megatron.core import distributed, optimizer, parallel_state, tensor_parallel
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
        from megatron.core.transformer import TransformerConfig
        from megatron.core.transformer.module import Float16Module

        if not parallel_state.model_parallel_is_initialized():
            parallel_state.initialize_model_parallel()
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)
        self.tracker = tensor_parallel.get_cuda_rng_tracker()
        self.replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
        precision = {"bf16": True, "params_dtype": torch.bfloat16}
        config = TransformerConfig(
            num_layers=_LAYERS,
            hidden_size=_HEADS * _WIDTH,
            ffn_hidden_size=128,
            num_attention_heads=_HEADS,
            num_query_groups=_GROUPS,
            normalization="RMSNorm",
            layernorm_epsilon=EPS,
            gated_linear_unit=True,
            activation_func=functional.silu,
            add_bias_linear=False,
            hidden_dropout=dropout,
            attention_dropout=dropout,
            init_method_std=0.05,
            finalize_model_grads_func=distributed.finalize_model_grads,
            **precision,
        )
        spec = get_gpt_layer_local_spec(normalization="RMSNorm")
        self.gpt = GPTModel(config, spec, _VOCABULARY, _SEQUENCE, position_embedding_type="rope")
        buffers = distributed.DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True
        )
        self.model = distributed.DistributedDataParallel(
            config, buffers, Float16Module(config, self.gpt.to("npu"))
        )
        settings = optimizer.OptimizerConfig(
            lr=1e-3, min_lr=0.0, use_distributed_optimizer=True, **precision
        )
        self.optimizer = optimizer.get_megatron_optimizer(settings, [self.model])

    def step(self, number: int) -> list[float]:
        """Return this rank's loss, and the norm of the gradient over all ranks."""
        from megatron.core.pipeline_parallel import get_forward_backward_func

        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        (report,) = get_forward_backward_func()(
            forward_step_func=_forward_step,
            data_iterator=iter([_batches(number)[dist.get_rank() % 2].to("npu")]),
            model=self.model,
            num_microbatches=1,
            seq_length=_SEQUENCE,
            micro_batch_size=2,
            forward_only=False,
        )
        return [report["loss"], float(self.optimizer.step()[1])]

    def state(self, is_loading: bool = False) -> dict[str, Any]:
        from megatron.core.dist_checkpointing.mapping import ShardedObject

        metadata = {"distrib_optim_sharding_type": "dp_reshardable", "dp_cp_group": self.replicas}
        options = {"metadata": metadata} if find_megatron().release >= (0, 15) else {}
        weights = self.gpt.sharded_state_dict(**options)
        states = rng.get_state(), self.tracker.get_states()
        return {
            "model": weights,
            "optimizer": self.optimizer.sharded_state_dict(weights, is_loading, **options),
            "rng": ShardedObject("rng", states, (dist.get_world_size(),), (dist.get_rank(),)),
        }

    def further_steps(self) -> list[list[float]]:
        return [self.step(number) for number in range(_STEPS, 2 * _STEPS)]


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """Without this, a card may sum in another order from run to run."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _batches(step: int) -> Tensor:
    """One for the even ranks and one for the odd, so that the reference costs the same for any."""
    generator = torch.Generator().manual_seed(step)
    return torch.randint(_VOCABULARY, (2, 2, _SEQUENCE + 1), generator=generator)


def _forward_step(data: Iterator[Tensor], model: Any) -> tuple[Tensor, Any]:
    tokens = next(data)
    positions = torch.arange(_SEQUENCE, device="npu").expand(len(tokens), -1)
    future = plain.band(_SEQUENCE, _SEQUENCE)[None, None].to("npu")
    losses = model(tokens[:, :-1], positions, future, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})


def _plain_loss(weights: dict[str, Tensor], tokens: Tensor) -> Tensor:
    frequencies = 10000 ** -(torch.arange(0, _WIDTH, 2) / _WIDTH)
    angles = torch.outer(torch.arange(_SEQUENCE), frequencies).repeat(1, 2)[:, None, None]
    x = weights["embedding.word_embeddings.weight"][tokens[:, :-1].t()]
    parts = ("input_layernorm", "self_attention.linear_qkv", "self_attention.linear_proj")
    parts_of_mlp = ("pre_mlp_layernorm", "mlp.linear_fc1", "mlp.linear_fc2")
    for layer in range(_LAYERS):
        norm, qkv, projection, mlp_norm, up, down = (
            weights[f"decoder.layers.{layer}.{part}.weight"] for part in (*parts, *parts_of_mlp)
        )
        # Each group holds its queries, then its key, then its value.
        heads = (plain_rms_norm(x, norm) @ qkv.t()).unflatten(-1, (_GROUPS, -1, _WIDTH))
        query, key = (
            plain_rotate(part, angles.cos(), angles.sin())
            for part in (heads[:, :, :, :-2].flatten(2, 3), heads[:, :, :, -2])
        )
        mixed = plain.attention(query, key, heads[:, :, :, -1], plain.band(_SEQUENCE, _SEQUENCE))
        x = x + mixed.flatten(2) @ projection.t()
        x = x + plain_swiglu(plain_rms_norm(x, mlp_norm) @ up.t()) @ down.t()
    x = plain_rms_norm(x, weights["decoder.final_layernorm.weight"])
    logits = x @ weights["output_layer.weight"].t()
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].t().flatten())


@check(
    "a Megatron step has the loss and gradient norm of plain torch, and lowers the loss",
    ranks=1,
    cure=_SUSPECTS.format("attention, norm, swiglu, rope, optimizer_step"),
)
def step() -> str:
    run = _Run(dropout=0.0, seed=1)
    weights = {n: p.detach().cpu().double().requires_grad_() for n, p in run.gpt.named_parameters()}
    losses = torch.stack([_plain_loss(weights, tokens) for tokens in _batches(0)])
    mean = losses[torch.arange(dist.get_world_size()) % 2].mean()
    norm = torch.cat([g.flatten() for g in torch.autograd.grad(mean, [*weights.values()])]).norm()
    first, second = torch.tensor([run.step(0), run.step(0)])
    errors = (
        # A mean over all tokens is far more accurate than any one number in bf16.
        close("the loss", first[0], losses[dist.get_rank() % 2], torch.float16),
        close("the gradient norm", first[1], norm, torch.bfloat16),
    )
    expect(second[0] < first[0], f"the loss went from {first[0]:.4f} to {second[0]:.4f}")
    return margin(*errors)


@check("a run with dropout saves a distributed checkpoint", ranks=1, cure=_RESUME_CURE)
def save() -> None:
    from megatron.core import dist_checkpointing

    with _deterministic():
        run = _Run(dropout=0.1, seed=1)
        for number in range(_STEPS):
            run.step(number)
        _CHECKPOINT.mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(run.state(), str(_CHECKPOINT))
        Path(f"steps-{dist.get_rank()}.json").write_text(json.dumps(run.further_steps()))


@check(
    "new processes go on from that checkpoint, bit for bit",
    ranks=1,
    cure=_RESUME_CURE,
    follows="training.save",
)
def resume() -> None:
    from megatron.core import dist_checkpointing

    with _deterministic():
        run = _Run(dropout=0.1, seed=2)
        state = dist_checkpointing.load(run.state(is_loading=True), str(_CHECKPOINT))
        run.gpt.load_state_dict(state["model"])
        run.optimizer.load_state_dict(state["optimizer"])
        rng.set_state(state["rng"][0])
        run.tracker.set_states(state["rng"][1])
        resumed = run.further_steps()
    straight = json.loads(Path(f"steps-{dist.get_rank()}.json").read_text())
    expect(resumed == straight, f"losses and gradient norms are {resumed}, not {straight}")
