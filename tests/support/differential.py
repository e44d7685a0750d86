"""Compares two steps of a `Case` on two ranks with stock Megatron's on one.

It compares the loss, every gradient, the optimizer's gradient norm and every weight's update.
The reference has the local spec, the plain optimizer, no recomputation and no fusion. It gets a
pack's documents as separate samples, a mask for a window, and zeroed gradients for frozen weights.
Tensors are matched by their keys and offsets in a checkpoint, and each replica is compared alone.
"""

import dataclasses
import inspect
import tempfile
import zlib
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import hybrids, random_batches, specs, stock_mends, user_hooks
from tests.support.context_parallel import cut_batch, cut_packed_batch, hidden_pairs
from tests.support.differences import differences
from tests.support.flat_parameters import FlatParameters
from tests.support.gpt import Job, Trainer, gpt_model, start_megatron, transformer_config
from tests.support.random_batches import LENGTH, PACKS, PER_TOKEN, VOCABULARY
from tests.support.rank import device, megatron_release, on_npu_side
from tests.support.ranks import RankFailure, on_npu, on_reference

BATCH, STEPS = 4, 2
# With so large an epsilon an update shows its gradient's size, and does not magnify rounding.
_ADAM = {"lr": 0.1, "adam_eps": 0.1}

_SP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
LAYOUTS = {
    "dp": {},
    "tp": {"tensor_model_parallel_size": 2},
    "sp": _SP,
    "pp": {"pipeline_model_parallel_size": 2},
    "ulysses": {"context_parallel_size": 2, "cp_comm_type": "a2a"},
    "ring": {"context_parallel_size": 2, "cp_comm_type": "p2p"},
    "ep": {"expert_model_parallel_size": 2},
    "etp": {"expert_tensor_parallel_size": 2},
    "sp, whole experts": {**_SP, "expert_tensor_parallel_size": 1},
    "sp, ep": {**_SP, "expert_tensor_parallel_size": 1, "expert_model_parallel_size": 2},
}
_EXPERTS = {k: v for k, v in specs.MODELS["moe"].config.items() if k != "moe_grouped_gemm"}
_LATENT = {
    k: v for k, v in specs.MODELS["mla"].config.items() if not k.startswith(("moe", "num_moe"))
}
_DELTA_NET = {
    "experimental_attention_variant": "gated_delta_net",
    "linear_attention_freq": [1, 0],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
MODELS = {"gpt": {}, "llama": {}, "moe": _EXPERTS, "mla": _LATENT, "delta net": _DELTA_NET}


@dataclasses.dataclass(frozen=True)
class Case:
    """`batches` is one of:

    none, causal     one document to a sample, with no mask or the causal one
    documents        a mask that keeps documents apart, as ``--reset-attention-mask`` makes it
    left, right      a mask with padding on that side
    scattered        a causal mask that hides further keys at random
    packed, padded   ``PackedSeqParams``, without or with padding after each document
    tail             ``PackedSeqParams`` that end before the tokens do
    """

    model: str = "llama"
    spec: str = "te"
    layout: str = "dp"
    batches: str = "none"
    micro_batch: int = 1
    window: int | None = None
    seed: int = 0  # Of the data, and of what is frozen.
    both: dict = dataclasses.field(default_factory=dict)  # Settings of the config for both sides,
    ours: dict = dataclasses.field(default_factory=dict)  # and those that must change no result.
    dtype: torch.dtype = torch.float32
    pattern: str | None = None  # With one, such as "M*M-", the model is a hybrid with Mamba-2.
    tied: bool = False
    frozen: str | None = None  # "matrices", or "some".
    hooks: tuple = ()  # Of "outputs", "experts", "penalty" and "gradients".
    # The rest must change no result either.
    wrapper: str = "ddp"  # Or "distributed optimizer", "megatron fsdp", "torch fsdp".
    ddp: dict = dataclasses.field(default_factory=dict)
    optimizer: dict = dataclasses.field(default_factory=dict)
    load: str | None = None  # "into new parameters", or "after the optimizer".
    deterministic: bool = False

    def job(self):
        config = {**MODELS[self.model], **self.both}
        if config.get("activation_func") == "quick_gelu":
            from megatron.core.fusions.fused_bias_geglu import quick_gelu

            config["activation_func"] = quick_gelu
        adam = {**_ADAM, "weight_decay": 0.0 if self.frozen else 0.1}
        job = Job(dtype=self.dtype, llama=self.model != "gpt", sequence=LENGTH, batch=BATCH)
        job = job.but(micro_batch=self.micro_batch, config=config, optimizer=adam)
        if not on_npu_side():
            return job
        config |= {**LAYOUTS[self.layout], **self.ours}
        if self.spec == "local" and megatron_release() <= (0, 16) and self.dtype == torch.float32:
            config["moe_grouped_gemm"] = False  # Its GroupedMLP takes only bf16.
        config["window_size"] = self.window and (self.window, 0)
        return job.but(
            spec=self.spec,
            distributed_optimizer=self.wrapper in ("distributed optimizer", "megatron fsdp"),
            ddp=self.ddp,
            optimizer=adam | self.optimizer,
        )

    def freezes(self, key, shape):
        if self.frozen == "matrices":
            return len(shape) > 1 and "norm" not in key
        # Both ends of a pipeline keep something to train.
        chance = zlib.crc32(key.encode(), self.seed) % 7 < 3 and "layer_norm" not in key
        return self.frozen == "some" and chance and "input_layernorm" not in key


class CaseTrainer(Trainer):
    def __init__(self, case):
        self.case, self.job, self.step = case, case.job(), 0
        self.config = transformer_config(self.job)
        _use_groups_of(self.config)
        self.gpt = self.build_gpt().to(device(), case.dtype)
        load = case.load if on_npu_side() else None
        if load == "into new parameters":
            _replace_parameters(self.gpt)
        self.flat = _used_parameters(self.gpt)
        self.flat.fill("before the load" if load == "after the optimizer" else "")
        self.first_weights = self.flat.weights()
        self.freeze_and_hook()
        self.model = self.distribute(self.gpt)
        self.optimizer = self.build_optimizer()
        if load == "after the optimizer":
            self.flat.fill()
            self.first_weights = self.flat.weights()
            self.optimizer.reload_model_params()

    def layer_spec(self):
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

        if self.case.model != "delta net":
            return get_gpt_decoder_block_spec(
                self.config, self.job.spec == "te", normalization=self.config.normalization
            )
        if not on_npu_side():
            return stock_mends.delta_net_on_local_layers(self.config, super().layer_spec())
        from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants

        return variants.get_transformer_block_with_experimental_attention_variant_spec(self.config)

    def build_gpt(self):
        options = {"share_embeddings_and_output_weights": self.case.tied}
        if self.case.pattern:
            rotates = self.job.llama and megatron_release() >= (0, 16)  # Before, stock raises.
            options["position_embedding_type"] = "rope" if rotates else "none"
            return hybrids.mamba_model(self.config, self.case.pattern, VOCABULARY, **options)
        if self.config.mrope_section:
            options["position_embedding_type"] = "mrope"
        job = self.job.but(vocabulary=VOCABULARY)
        return gpt_model(job, self.config, self.layer_spec(), **options)

    def freeze_and_hook(self):
        case, gpt, keys = self.case, self.gpt, self.flat.keys
        for name, parameter in gpt.named_parameters():
            if name in keys and case.freezes(keys[name], parameter.shape):
                if on_npu_side():
                    parameter.requires_grad_(False)
                else:  # Stock linears drop the gradient of a bias beside a frozen weight.
                    parameter.register_hook(torch.zeros_like)
        if not on_npu_side():
            stock_mends.let_experts_add_their_bias(gpt)
        if "outputs" in case.hooks:
            user_hooks.scale_outputs(gpt)
        if "experts" in case.hooks:
            user_hooks.scale_each_expert(gpt)
        if "penalty" in case.hooks:
            user_hooks.penalise_activations(gpt, lambda: self.loss_gradient)
        if "gradients" in case.hooks:
            masks = {name: values > 0 for name, values in self.flat.normal("mask").items()}
            if case.ours.get("gradient_accumulation_fusion"):
                # In stock Megatron too, that takes the weights of linears past their hooks.
                seen = [n for n in masks if masks[n].dim() == 1 or "embedding" in keys[n]]
                masks = {n: masks[n] for n in seen if not (case.tied and "word" in keys[n])}
            user_hooks.mask_gradients(gpt, masks)

    def distribute(self, module):
        if "fsdp" not in self.case.wrapper or not on_npu_side():
            return super().distribute(module)
        from megatron.core import distributed
        from megatron.core.transformer.module import Float16Module

        if self.case.dtype != torch.float32:
            module = Float16Module(self.config, module)
        self.config.finalize_model_grads_func = distributed.finalize_model_grads
        if self.case.wrapper == "torch fsdp":
            from megatron.core.distributed import TorchFullyShardedDataParallel as Wrapper

            settings = {}
        else:
            from megatron.core.distributed.fsdp import mcore_fsdp_adapter

            Wrapper = mcore_fsdp_adapter.FullyShardedDataParallel
            settings = {"use_megatron_fsdp": True, "use_distributed_optimizer": True}
        self.ddp_config = distributed.DistributedDataParallelConfig(**settings, **self.case.ddp)
        return Wrapper(self.config, self.ddp_config, module)

    def micro_batches(self):
        from megatron.core import parallel_state

        first = (self.case.seed * STEPS + self.step) * BATCH
        samples = [random_batches.sample(self.case.batches, first + i) for i in range(BATCH)]
        self.tokens = sum(sample["loss_mask"].sum() for sample in samples).item()
        size = self.job.micro_batch
        batches = [samples[start : start + size] for start in range(0, BATCH, size)]
        replicas = parallel_state.get_data_parallel_world_size()
        own = batches[parallel_state.get_data_parallel_rank() :: replicas]
        self.count = len(own)
        return own

    def model_inputs(self, samples):
        kind, packed, mask = self.case.batches, None, "attention_mask"
        if kind in PACKS and not on_npu_side():
            samples = random_batches.unpacked(*samples)
        batch = {n: torch.stack([s[n] for s in samples]).to(device()) for n in (*PER_TOKEN, mask)}
        # Megatron takes multimodal positions whole, and cuts their angles itself.
        places = random_batches.places_in_an_image(batch["tokens"], batch["position_ids"])
        if not on_npu_side():
            batch[mask] |= hidden_pairs([LENGTH], (self.case.window, 0)).to(device())
        elif kind == "none" or kind in PACKS:
            del batch[mask]
        if on_npu_side() and kind in PACKS:
            batch, packed = cut_packed_batch(batch, samples[0]["lengths"], samples[0]["real"])
        else:
            batch = cut_batch(batch)
        # Megatron takes the mean over micro-batches, and over the ranks that share a sample.
        shares = BATCH // self.job.micro_batch * self.config.context_parallel_size
        self.counted = batch["loss_mask"]
        self.weights = self.counted * shares / self.tokens
        per_token = self.config.calculate_per_token_loss
        self.loss_gradient = self.counted if per_token else self.weights / self.count
        inputs = {
            "input_ids": batch["tokens"],
            "position_ids": places if self.config.mrope_section else batch["position_ids"],
            "attention_mask": batch.get(mask),
            "labels": batch["labels"],
            "loss_mask": self.counted,
            "packed_seq_params": packed,
        }
        known = (
            inspect.signature(type(self.gpt).forward).parameters if self.case.pattern else inputs
        )
        return {name: value for name, value in inputs.items() if name in known}

    def loss(self, token_losses):
        share = (token_losses.float() * self.weights).sum()
        report = {"loss": share.detach().clone()}
        if self.config.calculate_per_token_loss:
            return (token_losses.float() * self.counted).sum(), self.counted.sum().int(), report
        # Megatron multiplies this by the group's size, expecting a share of the mean.
        return share / self.config.context_parallel_size, report

    def results(self):
        """Sharded optimizers hold no whole gradient. There the updates stand for them."""
        steps, before = [], self.first_weights
        for self.step in range(STEPS):
            self.model.zero_grad_buffer()
            self.optimizer.zero_grad()
            found = {"loss": self.forward_backward()}
            if self.case.wrapper == "ddp" or not on_npu_side():
                found["gradient"] = self.flat.gradients()
            found["gradient norm"] = float(self.optimizer.step()[1])
            if self.case.wrapper == "megatron fsdp":
                self.model.state_dict()  # Puts the shards in place of the freed parameters.
            after = self.flat.weights()
            steps.append({**found, "update": after - before, "weight": after})
            before = after
        return {"shards": [tuple(shard) for shard in self.flat.shards], "steps": steps}


def _used_parameters(model):
    """Tied to the embedding of multi-token prediction, the output layer's own weight lies idle."""
    if not (model.share_embeddings_and_output_weights and getattr(model, "mtp_process", False)):
        return FlatParameters(model)
    idle, model.output_layer.weight = model.output_layer.weight, None
    flat = FlatParameters(model)
    model.output_layer.weight = idle
    return flat


def _replace_parameters(model):
    """As a model that was built on the meta device gets them: with attributes, but no hooks."""
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            new = torch.nn.Parameter(torch.empty_like(old))
            vars(new).update(vars(old))
            setattr(module, name, new)


_groups = None


def _use_groups_of(config):
    from megatron.core import parallel_state
    from torch.distributed.tensor import debug

    global _groups
    sizes = {
        "tp": config.tensor_model_parallel_size,
        "pp": config.pipeline_model_parallel_size,
        "context_parallel_size": config.context_parallel_size,
        "expert_model_parallel_size": config.expert_model_parallel_size,
        "expert_tensor_parallel_size": config.expert_tensor_parallel_size,
    }
    if sizes != _groups:
        parallel_state.destroy_model_parallel()
        start_megatron(**(_groups := sizes))
        # They would hand out an equal mesh whose groups are gone.
        debug._clear_python_sharding_prop_cache()
        debug._clear_fast_path_sharding_prop_cache()


def forget_the_last_model():
    """Megatron keeps these for the process, and sizes them by the first model that it meets."""
    from megatron.core import parallel_state
    from megatron.core.transformer import multi_token_prediction
    from megatron.core.transformer.moe import moe_utils

    multi_token_prediction.MTPLossLoggingHelper.tracker.clear()
    if megatron_release() >= (0, 18):
        from megatron.core.transformer.moe import moe_logging

        moe_logging.destroy_moe_metrics_tracker()
    else:
        owner = parallel_state if megatron_release() == (0, 12) else moe_utils
        owner.get_moe_layer_wise_logging_tracker().clear()
    if megatron_release() >= (0, 16):
        from megatron.core.pipeline_parallel import fine_grained_activation_offload as offload

        offload.PipelineOffloadManager.reset_instance()


def mend_stock():
    if not on_npu_side():
        stock_mends.let_the_router_run()
        stock_mends.let_latent_attention_run()
        stock_mends.let_multi_token_prediction_run()


def run_all(cases, folder):
    """Results go to files, so that they outlive a later case that raises, crashes or hangs."""
    mend_stock()
    for index, case in cases.items():
        if on_npu_side():
            torch.set_deterministic_debug_mode("error" if case.deterministic else "default")
        forget_the_last_model()
        rank = dist.get_rank() if on_npu_side() else "stock"
        torch.save(CaseTrainer(case).results(), Path(folder, f"{index}.{rank}"))
        dist.barrier()


def faults(cases, **options):
    """For each case, what differs from stock Megatron. `options` are those of `on_npu`."""
    options = {"world": 2, "deterministic": False, **options}
    with tempfile.TemporaryDirectory() as folder:
        found = _errors(on_reference, dict(enumerate(cases)), folder, ["stock"], {})
        assert not found, "\n".join(f"Stock fails on {cases[i]}\n{e}" for i, e in found.items())
        by_layout = dict(sorted(enumerate(cases), key=lambda entry: entry[1].layout))
        found = _errors(on_npu, by_layout, folder, [0, 1], options)

        def compare(index):
            paths = (Path(folder, f"{index}.{rank}") for rank in ("stock", 0, 1))
            stock, *ranks = (torch.load(path, weights_only=False) for path in paths)
            return differences(ranks, stock, cases[index].dtype)

        return [[found[i]] if i in found else compare(i) for i in range(len(cases))]


def _errors(side, cases, folder, ranks, options):
    """After a case that fails the ranks are out of step, so the rest get new ones."""
    errors = {}
    while cases:
        try:
            side(run_all, cases, folder, **options)
            break
        except RankFailure as failure:
            left = [i for i in cases if not all(Path(folder, f"{i}.{r}").exists() for r in ranks)]
            errors[left[0]] = max(filter(None, failure.errors), key=len)
            cases = {index: cases[index] for index in left[1:]}
    return errors
