"""The counts of one Megatron training step on a Qwen3 that is scaled down."""

from typing import Any

import torch
from torch import Tensor

from benchmarks._qwen import HEAD_SIZE, HEADS, TOKENS, VOCABULARY, Model
from benchmarks._traffic import Traffic
from npu_adapter import emulator
from npu_adapter.acceptance.job import Job, Trainer

MICRO_BATCHES, LOCAL_EXPERTS = 2, 16


class Step(Trainer):
    """Tokens, widths and the vocabulary are divided by `shrink`. Each rank holds 16 experts.

    `joined` attention heads become one, which is that much wider.
    """

    def __init__(
        self, model: Model, layers: int, shrink: int, spec: str, joined: int = 1, **options: Any
    ) -> None:
        ranks = torch.distributed.get_world_size()
        if model.experts > 1:
            options |= {
                "num_moe_experts": LOCAL_EXPERTS * ranks,
                "expert_model_parallel_size": ranks,
                "moe_router_topk": model.top_k,
                "moe_grouped_gemm": True,
                "moe_token_dispatcher_type": "alltoall",
                "moe_aux_loss_coeff": 1e-3,
            }
        config = {
            "num_layers": layers,
            "hidden_size": model.hidden // shrink,
            "ffn_hidden_size": model.feed_forward // shrink,
            "num_attention_heads": HEADS // joined,
            "num_query_groups": model.key_heads // joined,
            "kv_channels": HEAD_SIZE * joined // shrink,
            "qk_layernorm": True,
            "use_cpu_initialization": True,
            # The defaults of Megatron's command line.
            "gradient_accumulation_fusion": True,
            "bias_activation_fusion": True,
            "bias_dropout_fusion": True,
        }
        job = Job(
            dtype=torch.bfloat16,
            spec=spec,
            sequence=TOKENS // shrink,
            vocabulary=VOCABULARY // shrink,
            distributed_optimizer=True,
            seed=0,
            config=config | options,
            optimizer={"lr": 1e-4, "clip_grad": 1e-3},  # Below the norm, so every step clips.
        )
        super().__init__(job)
        # The reduction is counted apart from the passes, and bf16 has no loss scale.
        self.config.finalize_model_grads_func = self.config.grad_scale_func = None
        self.parameters = sum(parameter.numel() for parameter in self.gpt.parameters())
        # Made once, so that the counts hold nothing of a data loader.
        self.inputs, self.labels = torch.randint(job.vocabulary, (2, 1, job.sequence)).to("npu")
        self.positions = torch.arange(job.sequence)[None].to("npu")
        self.count = torch.tensor(job.sequence, dtype=torch.int).to("npu")

    def micro_batches(self) -> list[Tensor]:
        return [self.inputs] * MICRO_BATCHES

    def model_inputs(self, rows: Tensor) -> dict[str, Any]:
        return {
            "input_ids": rows,
            "position_ids": self.positions,
            "attention_mask": None,
            "labels": self.labels,
        }

    def loss(self, token_losses: Tensor) -> tuple[Any, ...]:
        self.last_loss = token_losses.detach()
        return token_losses.sum(), self.count.clone(), {}

    def zero(self) -> None:
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()

    def reduce(self) -> None:
        from megatron.core.distributed import finalize_model_grads

        finalize_model_grads([self.model])

    def counts(self) -> dict[str, float]:
        """Of the passes, for each micro-batch; and of the optimizer, for each parameter."""

        def used(phase: Any) -> tuple[Any, int]:
            emulator.reset_usage()
            resting = emulator.usage().peak_memory
            phase()
            return emulator.usage(), emulator.usage().peak_memory - resting

        def watched(phase: Any) -> Traffic:
            with Traffic() as traffic:
                phase()
            return traffic

        phases = self.zero, self.passes, self.reduce, self.optimizer.step
        for phase in phases:
            phase()
        # A dispatch mode changes what autograd does in place, so the peaks are from another step.
        _, (passes, peak), _, (_, temporary) = map(used, phases)
        zeroing = watched(self.zero)
        emulator.reset_usage()
        moved = watched(self.passes)
        blocking = emulator.usage().launches["copy_to_device"] - moved.pinned_uploads
        reducing, stepping = watched(self.reduce), watched(self.optimizer.step)

        logits = (
            torch.randn(self.job.sequence, 1, self.job.vocabulary)
            .bfloat16()
            .to("npu")
            .requires_grad_()
        )
        loss = self.gpt.compute_language_model_loss
        losing = watched(lambda: torch.autograd.grad(loss(self.labels, logits * 1).sum(), logits))
        copying = watched(lambda: torch.autograd.grad(logits * 1, logits, logits.detach()))
        return {
            "launches": passes.launches.total() / MICRO_BATCHES,
            "waits": (passes.syncs.total() + blocking) / MICRO_BATCHES,
            "ai_cpu": passes.ai_cpu.total() / MICRO_BATCHES,
            "bytes": moved.bytes / MICRO_BATCHES,
            "peak": peak,
            "per_logit": (losing.bytes - copying.bytes) / logits.numel(),
            "upkeep": (zeroing.bytes + reducing.bytes) / self.parameters,
            "stepping": stepping.bytes / self.parameters,
            "temporary": temporary / self.parameters,
            "loss": self.last_loss.mean().item(),
        }
