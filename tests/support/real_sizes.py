"""Takes a training step of a published model on shapes alone, as one of eight ranks."""

import dataclasses
import functools
import os
from collections import Counter

import torch
import torch.distributed as dist

from benchmarks.guard import Meter
from tests.support import gpt, hybrids, sparse_attention
from tests.support.rank import megatron_release

RANKS = 8
#: What `pretrain()` sets with --bf16, where the config's own defaults differ.
PRETRAIN_DEFAULTS = {
    "bf16": True,
    "params_dtype": torch.bfloat16,
    "gradient_accumulation_fusion": True,
    "masked_softmax_fusion": True,
    "bias_activation_fusion": True,
    "bias_dropout_fusion": True,
    "apply_rope_fusion": True,
    "persist_layer_norm": True,
    "attention_softmax_in_fp32": False,
}


@dataclasses.dataclass(frozen=True)
class Run:
    tp: int
    tokens: int
    chip: str
    is_guarded: bool = True

    def __str__(self):
        return f"tp{self.tp}-{self.tokens // 1024}k-{self.chip}"


@dataclasses.dataclass
class Findings:
    launches: Counter
    ai_cpu: Counter
    fallbacks: set
    #: The most tokens that a grouped matmul got.
    expert_rows: int
    #: What the kernel guard cost.
    guard: Meter
    #: All that the emulator counted.
    usage: object


def step(model, run, changes):
    """A breached limit raises. `changes` are further keywords for the config."""
    import torch_npu
    from megatron.core.transformer.moe.router import TopKRouter

    from npu_adapter import emulator, undo
    from npu_adapter.emulator import shapes
    from npu_adapter.ops import guard
    from npu_adapter.ops.fallback import fallbacks
    from npu_adapter.planning.megatron_job import route_evenly

    os.environ.update(NPU_ADAPTER_CHIP=run.chip, WORLD_SIZE=str(RANKS))
    expert_rows, grouped_matmul = [], torch_npu.npu_grouped_matmul

    def watched(inputs, *args, **kwargs):
        expert_rows.append(len(inputs[0]))
        return grouped_matmul(inputs, *args, **kwargs)

    torch_npu.npu_grouped_matmul = watched
    meter = Meter()
    shapes.start(ranks=RANKS, on_launch=meter.launch)
    undo("step_audit")  # It judges values, and these are only shapes.
    TopKRouter.routing = functools.partialmethod(
        functools.partial(route_evenly, TopKRouter.routing)
    )
    torch.npu.set_device(0)
    dist.init_process_group("hccl")
    trainer = _Trainer(model, run, changes)
    emulator.reset_usage()
    meter.other_seconds = 0
    with meter.watching() if run.is_guarded else guard.paused():
        trainer.train_step()
    usage = emulator.usage()
    return Findings(
        usage.launches, usage.ai_cpu, set(fallbacks), max(expert_rows, default=0), meter, usage
    )


class _Trainer(gpt.Trainer):
    """The shortest sequences have the data loader's mask, and the middle ones are packed."""

    def __init__(self, model, run, changes):
        self.model_size, self.step = model, 0
        tp = min(run.tp, model.config["num_attention_heads"])
        settings = {**PRETRAIN_DEFAULTS, **model.config, **_layout(model, tp), **changes}
        settings["activation_func"] = _activation(settings["activation_func"])
        multiple = 128 * tp
        self.job = gpt.Job(
            tp=tp,
            dtype=torch.bfloat16,
            sequence=run.tokens,
            vocabulary=-(-model.vocabulary // multiple) * multiple,
            distributed_optimizer=True,
            config=settings,
        )
        self.config = config = gpt.transformer_config(self.job)
        gpt.start_megatron(
            tp,
            context_parallel_size=config.context_parallel_size,
            expert_model_parallel_size=config.expert_model_parallel_size,
            expert_tensor_parallel_size=config.expert_tensor_parallel_size,
        )
        with torch.device("npu"):  # Megatron would fill a table of positions on the host.
            self.gpt = self.build_gpt()
        self.model = self.distribute(self.gpt)
        self.optimizer = self.build_optimizer()

    def build_gpt(self):
        from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
        from megatron.core.models.gpt import gpt_layer_specs as specs

        config, sizes = self.config, (self.job.vocabulary, self.job.sequence)
        options = {"position_embedding_type": "rope", **self.model_size.model}
        if config.is_hybrid_model:
            return _hybrid(config, *sizes, **options)
        if config.experimental_attention_variant == "dsa":
            spec = sparse_attention.layer_spec(config)
        elif config.experimental_attention_variant:
            spec = variants.get_transformer_block_with_experimental_attention_variant_spec(config)
        else:
            spec = specs.get_gpt_decoder_block_spec(config, True, config.normalization)
        return gpt.gpt_model(self.job.but(spec="te"), config, spec, **options)

    def micro_batches(self):
        tokens = self.job.sequence // self.config.context_parallel_size
        return [torch.randint(self.job.vocabulary, (1, tokens + 1)).to("npu")]

    def model_inputs(self, rows):
        tokens, config = self.job.sequence, self.config
        inputs = {
            "input_ids": rows[:, :-1].contiguous(),
            "position_ids": torch.arange(rows.shape[1] - 1, device="npu")[None],
            "attention_mask": None,
            "labels": rows[:, 1:].contiguous(),
        }
        if tokens <= 4096:
            future = torch.ones(1, 1, tokens, tokens, dtype=torch.bool).triu_(1)
            inputs["attention_mask"] = future.to("npu")
        elif tokens <= 32768 and _takes_packs(config):
            bounds = [0, 1024, 1088, 5120, tokens]
            inputs["packed_seq_params"] = hybrids.packed_parameters(bounds)
        return inputs


def _takes_packs(config):
    variant = config.experimental_attention_variant
    return not variant or (variant == "dsa" and megatron_release() >= (0, 19))


def _layout(model, tp):
    """One rank has all experts, under the default dispatcher. Otherwise the ranks share them."""
    layout = {"sequence_parallel": tp > 1}
    if "num_moe_experts" in model.config and tp > 1:
        inner = 2 if tp == 2 and not model.config["add_bias_linear"] else 1
        layout |= {
            "moe_token_dispatcher_type": "alltoall",
            "expert_tensor_parallel_size": inner,
            # Megatron does not group a single expert.
            "expert_model_parallel_size": min(RANKS // inner, model.config["num_moe_experts"] // 2),
        }
    return layout


def _activation(function):
    from megatron.core import activations
    from megatron.core.fusions.fused_bias_geglu import quick_gelu

    return {**vars(activations), "quick_gelu": quick_gelu}.get(function, function)


def _hybrid(config, *sizes, **options):
    from megatron.core.models.mamba import MambaModel
    from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec

    name = "hybrid_layer_pattern" if megatron_release() >= (0, 17) else "hybrid_override_pattern"
    return MambaModel(config, mamba_stack_spec, *sizes, **{name: "M*-"}, **options)
