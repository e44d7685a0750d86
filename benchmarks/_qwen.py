"""Qwen3 models, scaled down, and the counts of one Megatron training step on them."""

from dataclasses import dataclass
from typing import Any

TOKENS, VOCABULARY, HEADS, HEAD_SIZE = 4096, 151936, 32, 128
MICRO_BATCHES, LOCAL_EXPERTS = 2, 16


@dataclass(frozen=True)
class Model:
    layers: int
    hidden: int
    feed_forward: int
    key_heads: int
    #: Sequences in a step of MindSpeed-LLM's recipe, which share one step of the optimizer.
    batch: int
    experts: int = 1
    top_k: int = 1

    def weights_of_a_layer(self, experts: int) -> int:
        attention = 2 * (HEADS + self.key_heads) * HEAD_SIZE
        router = self.experts if self.experts > 1 else 0
        return self.hidden * (attention + router + 3 * self.feed_forward * experts)

    @property
    def parameters(self) -> int:
        return self.layers * self.weights_of_a_layer(self.experts) + 2 * VOCABULARY * self.hidden

    @property
    def flops(self) -> float:
        """Of a micro-batch. Causal attention has 2 products forward and 5 backward, each halved."""
        weights = self.layers * self.weights_of_a_layer(self.top_k) + VOCABULARY * self.hidden
        return 6 * TOKENS * weights + self.layers * 7 * TOKENS**2 * HEADS * HEAD_SIZE


MODELS = {
    "dense": Model(36, 4096, 12288, key_heads=8, batch=64),
    "moe": Model(48, 2048, 768, key_heads=4, batch=256, experts=128, top_k=8),
}


class Job:
    """Tokens, widths and the vocabulary are divided by `shrink`. Each rank holds 16 experts.

    `joined` attention heads become one, which is that much wider.
    """

    def __init__(
        self, model: Model, layers: int, shrink: int, spec: str, joined: int = 1, **options: Any
    ) -> None:
        import torch
        from megatron.core import distributed, optimizer
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt import gpt_layer_specs as specs
        from megatron.core.transformer import TransformerConfig
        from megatron.core.transformer.module import Float16Module

        ranks = torch.distributed.get_world_size()
        self.tokens, self.vocabulary = TOKENS // shrink, VOCABULARY // shrink
        if model.experts > 1:
            options |= {
                "num_moe_experts": LOCAL_EXPERTS * ranks,
                "expert_model_parallel_size": ranks,
                "moe_router_topk": model.top_k,
                "moe_grouped_gemm": True,
                "moe_token_dispatcher_type": "alltoall",
                "moe_aux_loss_coeff": 1e-3,
            }
        dtypes = {"bf16": True, "params_dtype": torch.bfloat16}
        config = TransformerConfig(
            num_layers=layers,
            hidden_size=model.hidden // shrink,
            ffn_hidden_size=model.feed_forward // shrink,
            num_attention_heads=HEADS // joined,
            num_query_groups=model.key_heads // joined,
            kv_channels=HEAD_SIZE * joined // shrink,
            qk_layernorm=True,
            normalization="RMSNorm",
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            use_cpu_initialization=True,
            # The defaults of Megatron's command line.
            gradient_accumulation_fusion=True,
            bias_activation_fusion=True,
            bias_dropout_fusion=True,
            **dtypes,
            **options,
        )
        parts = {"num_experts": config.num_moe_experts, "qk_layernorm": True}
        parts["moe_grouped_gemm"] = config.moe_grouped_gemm
        if spec == "te":
            layer = specs.get_gpt_layer_with_transformer_engine_spec(**parts)
        else:
            layer = specs.get_gpt_layer_local_spec(normalization="RMSNorm", **parts)
        torch.manual_seed(0)
        self.gpt = GPTModel(
            config, layer, self.vocabulary, self.tokens, position_embedding_type="rope"
        ).to("npu")
        reduction = distributed.DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True
        )
        self.model = distributed.DistributedDataParallel(
            config, reduction, Float16Module(config, self.gpt)
        )
        # The norm is always above this, so every step clips.
        how = optimizer.OptimizerConfig(
            lr=1e-4, min_lr=0.0, clip_grad=1e-3, use_distributed_optimizer=True, **dtypes
        )
        self.optimizer = optimizer.get_megatron_optimizer(how, [self.model])
        self.parameters = sum(parameter.numel() for parameter in self.gpt.parameters())
        self.inputs, self.labels = torch.randint(self.vocabulary, (2, 1, self.tokens)).to("npu")
        self.positions = torch.arange(self.tokens)[None].to("npu")
        self.count = torch.tensor(self.tokens, dtype=torch.int).to("npu")
        self.last_loss: Any = None

    def zero(self) -> None:
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()

    def reduce(self) -> None:
        from megatron.core.distributed import finalize_model_grads

        finalize_model_grads([self.model])

    def passes(self) -> None:
        from megatron.core.pipeline_parallel import get_forward_backward_func

        def total(losses: Any) -> tuple[Any, ...]:
            self.last_loss = losses.detach()
            return losses.sum(), self.count.clone(), {}

        get_forward_backward_func()(
            forward_step_func=lambda _, model: (
                model(self.inputs, self.positions, None, labels=self.labels),
                total,
            ),
            data_iterator=iter(()),
            model=self.model,
            num_microbatches=MICRO_BATCHES,
            seq_length=self.tokens,
            micro_batch_size=1,
            forward_only=False,
        )

    def counts(self) -> dict[str, float]:
        """Of the passes, for each micro-batch; and of the optimizer, for each parameter."""
        import torch

        from benchmarks._traffic import Traffic
        from npu_adapter import emulator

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

        logits = torch.randn(self.tokens, 1, self.vocabulary).bfloat16().to("npu").requires_grad_()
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
