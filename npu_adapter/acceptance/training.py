"""A small Llama in bf16 on Megatron's distributed optimizer, data parallel over all ranks."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from npu_adapter.acceptance import plain
from npu_adapter.acceptance.comparison import close, margin
from npu_adapter.acceptance.definition import check, expect
from npu_adapter.acceptance.job import Job, Trainer
from npu_adapter.acceptance.kernels.norm import EPS, plain_rms_norm
from npu_adapter.acceptance.kernels.rope import plain_rotate
from npu_adapter.acceptance.kernels.swiglu import plain_swiglu
from npu_adapter.patching.releases import find_megatron

_LAYERS, _HEADS, _GROUPS, _WIDTH = 2, 4, 2, 32
_VOCABULARY, _SEQUENCE = 128, 32
_JOB = Job(
    dtype=torch.bfloat16,
    sequence=_SEQUENCE,
    vocabulary=_VOCABULARY,
    micro_batch=2,
    distributed_optimizer=True,
    config={
        "num_layers": _LAYERS,
        "hidden_size": _HEADS * _WIDTH,
        "ffn_hidden_size": 128,
        "num_attention_heads": _HEADS,
        "num_query_groups": _GROUPS,
        "layernorm_epsilon": EPS,
        "init_method_std": 0.05,
    },
    optimizer={"lr": 1e-3},
)
# Relative to the scratch folder, in which the worker runs.
_CHECKPOINT = "checkpoint"
_SUSPECTS = (
    "Mend any failure above first. Then find the patch to turn off by naming these in "
    "NPU_ADAPTER_DISABLE, one at a time: {}."
)
_RESUME_FIX = _SUSPECTS.format("checkpoint_preload, checkpoint_load, optimizer_step, attention")


def _two_steps(run: Trainer) -> list[list[float | None]]:
    return [list(run.train_step()) for _ in range(2)]


def _sharding() -> str | None:
    """The default of Megatron's command line."""
    return "dp_reshardable" if find_megatron().release >= (0, 15) else None


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """Without this, a card may sum in another order from run to run."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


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
    fix=_SUSPECTS.format("attention, norm, swiglu, rope, optimizer_step"),
)
def step() -> str:
    run = Trainer(_JOB)
    weights = {n: p.detach().cpu().double().requires_grad_() for n, p in run.gpt.named_parameters()}
    losses = torch.stack([_plain_loss(weights, tokens) for tokens in run.rows()])
    mean = losses[torch.arange(dist.get_world_size()) % 2].mean()
    norm = torch.cat([g.flatten() for g in torch.autograd.grad(mean, [*weights.values()])]).norm()
    first = torch.tensor(run.train_step())
    run.step = 0  # The same batch again.
    second = run.train_step()
    errors = (
        # A mean over all tokens is far more accurate than any one number in bf16.
        close("the loss", first[0], losses[dist.get_rank() % 2], torch.float16),
        close("the gradient norm", first[1], norm, torch.bfloat16),
    )
    expect(second[0] < first[0], f"the loss went from {first[0]:.4f} to {second[0]:.4f}")
    return margin(*errors)


@check("a run with dropout saves a distributed checkpoint", ranks=1, fix=_RESUME_FIX)
def save() -> None:
    with _deterministic():
        run = Trainer(replace(_JOB, dropout=0.1))
        _two_steps(run)
        run.save(_CHECKPOINT, _sharding())
        Path(f"steps-{dist.get_rank()}.json").write_text(json.dumps(_two_steps(run)))


@check(
    "new processes go on from that checkpoint, bit for bit",
    ranks=1,
    fix=_RESUME_FIX,
    follows="training.save",
)
def resume() -> None:
    with _deterministic():
        run = Trainer(replace(_JOB, dropout=0.1, seed=2))
        run.load(_CHECKPOINT, _sharding())
        resumed = _two_steps(run)
    straight = json.loads(Path(f"steps-{dist.get_rank()}.json").read_text())
    expect(resumed == straight, f"losses and gradient norms are {resumed}, not {straight}")
