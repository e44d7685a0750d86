"""Compares one step of a `Case` on two ranks with stock Megatron's on one: loss and gradients.

The reference has the local spec, no recomputation and no fusion. A full mask stands for its
packing and its window. Gradients are matched by their keys and offsets in a checkpoint, and each
replica is compared by itself.
"""

import dataclasses
import itertools
import traceback
from types import SimpleNamespace

import torch

from tests.support import specs, stock_mends
from tests.support.context_parallel import (
    ContextTrainer,
    cut_batch,
    cut_packed_batch,
    hidden_pairs,
)
from tests.support.gpt import (
    Job,
    checkpoint_metadata,
    fill_weights,
    start_megatron,
    transformer_config,
)
from tests.support.rank import device, megatron_release, on_npu_side
from tests.support.ranks import on_npu, on_reference

LENGTH, BATCH = 16, 4
TOLERANCE = 2e-4  # Of a tensor's largest gradient.

_SP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
LAYOUTS = {
    "dp": {},
    "tp": {"tensor_model_parallel_size": 2},
    "sp": _SP,
    "pp": {"pipeline_model_parallel_size": 2},
    "ulysses": {"context_parallel_size": 2, "cp_comm_type": "a2a"},
    "ring": {"context_parallel_size": 2, "cp_comm_type": "p2p"},
    "ep": {"expert_model_parallel_size": 2},
    "sp, whole experts": {**_SP, "expert_tensor_parallel_size": 1},
    "sp, ep": {**_SP, "expert_tensor_parallel_size": 1, "expert_model_parallel_size": 2},
}
_EXPERTS = {k: v for k, v in specs.MODELS["moe"].config.items() if k != "moe_grouped_gemm"}
_LATENT = {
    k: v for k, v in specs.MODELS["mla"].config.items() if not k.startswith(("moe", "num_moe"))
}
_NORMS = {
    "mlp.linear_fc1": "pre_mlp_layernorm",
    "linear_q_up_proj": "q_layernorm",
    "linear_kv_up_proj": "kv_layernorm",
}
MODELS = {"gpt": {}, "llama": {}, "moe": _EXPERTS, "mla": _LATENT}


@dataclasses.dataclass(frozen=True)
class Case:
    """`batches` is one of:

    none, causal     one document to a sample, with no mask or the causal one
    documents        a mask that keeps documents apart, as ``--reset-attention-mask`` makes it
    left, right      a mask with padding on that side
    scattered        a causal mask that hides further keys at random
    packed, padded   ``PackedSeqParams``, without or with padding after each document
    """

    model: str = "llama"
    spec: str = "te"
    layout: str = "dp"
    batches: str = "none"
    micro_batch: int = 1
    window: int | None = None
    seed: int = 0  # Of the data.
    both: dict = dataclasses.field(default_factory=dict)  # Settings of the config for both sides,
    ours: dict = dataclasses.field(default_factory=dict)  # and those that must change no result.

    def job(self):
        config = {**MODELS[self.model], **self.both}
        if on_npu_side():
            config |= {**LAYOUTS[self.layout], **self.ours}
            if self.spec == "local" and megatron_release() == (0, 16):
                config["moe_grouped_gemm"] = False  # Its GroupedMLP takes only bf16.
            config["window_size"] = self.window and (self.window, 0)
        return Job(
            llama=self.model != "gpt",
            spec=self.spec if on_npu_side() else "local",
            sequence=LENGTH,
            batch=BATCH,
            micro_batch=self.micro_batch,
            config=config,
        )


class CaseTrainer(ContextTrainer):
    def __init__(self, case):
        self.case, self.job, self.step = case, case.job(), 0
        self.config = transformer_config(self.job)
        _use_groups_of(self.config)
        self.gpt = self.build_gpt().to(device())
        fill_weights(SimpleNamespace(sharded_state_dict=lambda **_: _state(self.gpt)))
        self.model = self.distribute(self.gpt)
        self.optimizer = self.build_optimizer()

    def layer_spec(self):
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

        return get_gpt_decoder_block_spec(
            self.config, self.job.spec == "te", normalization=self.config.normalization
        )

    def micro_batches(self):
        from megatron.core import parallel_state

        samples = [_sample(self.case, index) for index in range(BATCH)]
        self.tokens = sum(sample["loss_mask"].sum() for sample in samples).item()
        own = samples[parallel_state.get_data_parallel_rank() :: _replicas()]
        size = self.job.micro_batch
        return [own[start : start + size] for start in range(0, len(own), size)]

    def model_inputs(self, samples):
        names = "tokens", "labels", "position_ids", "loss_mask", "attention_mask"
        batch = {name: torch.stack([s[name] for s in samples]).to(device()) for name in names}
        kind, packed = self.case.batches, None
        if not on_npu_side():
            batch["attention_mask"] |= hidden_pairs([LENGTH], (self.case.window, 0)).to(device())
        elif kind in ("none", "packed", "padded"):
            del batch["attention_mask"]
        if on_npu_side() and kind in ("packed", "padded"):
            batch, packed = cut_packed_batch(batch, samples[0]["lengths"], samples[0]["real"])
        else:
            batch = cut_batch(batch)
        # Megatron takes the mean over micro-batches, and over the ranks that share a sample.
        shares = BATCH // self.job.micro_batch * self.config.context_parallel_size
        self.weights = batch["loss_mask"] * shares / self.tokens
        return {
            "input_ids": batch["tokens"],
            "position_ids": batch["position_ids"],
            "attention_mask": batch.get("attention_mask"),
            "labels": batch["labels"],
            "packed_seq_params": packed,
        }

    def results(self):
        self.model.zero_grad_buffer()
        loss = self.forward_backward()
        gradients = [parameter.main_grad.clone() for parameter in self.gpt.parameters()]
        norm = float(self.optimizer.step()[1])
        for parameter, gradient in zip(self.gpt.parameters(), gradients, strict=True):
            parameter.data.copy_(gradient)
        return {"loss": loss, "gradient norm": norm, "gradients": _shards(self.gpt)}


def _replicas():
    from megatron.core import parallel_state

    return parallel_state.get_data_parallel_world_size()


_groups = None


def _use_groups_of(config):
    from megatron.core import parallel_state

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


def _sample(case, index):
    generator = torch.Generator().manual_seed(case.seed * BATCH + index)

    def below(limit):
        return int(torch.randint(limit, (), generator=generator))

    lengths, real, place = [LENGTH], (), torch.arange(LENGTH)
    counted, hidden = torch.ones(LENGTH, dtype=torch.bool), False
    if case.batches in ("documents", "packed", "padded"):
        unit = 1 if case.batches == "documents" else 4  # Context parallelism cuts each in four.
        ends = {unit * (1 + below(LENGTH // unit)) for _ in range(below(4))} | {LENGTH}
        lengths = [end - start for start, end in itertools.pairwise([0, *sorted(ends)])]
    positions = torch.cat([torch.arange(length) for length in lengths])
    if case.batches == "padded":
        real = [length - below(4) for length in lengths]
        counted = positions < torch.tensor(real).repeat_interleave(torch.tensor(lengths))
    elif case.batches in ("left", "right"):
        counted = (place if case.batches == "left" else place.flip(0)) >= below(LENGTH - 2)
        hidden = ~counted
    elif case.batches == "scattered":
        hidden = (torch.rand(LENGTH, LENGTH, generator=generator) < 0.3).fill_diagonal_(False)
    tokens = torch.randint(64, (LENGTH + 1,), generator=generator)
    return {
        "tokens": tokens[:-1],
        "labels": tokens[1:],
        "position_ids": positions,
        "loss_mask": counted.float(),
        "attention_mask": (hidden_pairs(lengths) | hidden)[None],
        "lengths": lengths,
        "real": real,
    }


def _state(model):
    """The sharded state, with the local spec's keys for the norms that the other spec fuses."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    state = model.sharded_state_dict(metadata=checkpoint_metadata())
    for entry in nested_values(state):
        for fused, alone in _NORMS.items():
            entry.key = entry.key.replace(f"{fused}.layer_norm_", f"{alone}.")
    return state


def _shards(model):
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    state = _state(model)
    apply_factories(state)
    shards = []
    for shard in nested_values(state):
        if isinstance(shard, ShardedTensor) and shard.data.is_floating_point():
            sizes = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
            place = tuple(slice(o, o + n) for o, n in zip(shard.global_offset, sizes, strict=True))
            values = shard.data.detach().reshape(sizes).to("cpu", copy=True)
            shards.append((shard.key, tuple(shard.global_shape), place, values))
    return shards


def run_all(cases):
    """Stops at the first case that raises, after which the ranks may be out of step."""
    if not on_npu_side():
        stock_mends.let_the_router_run()
        stock_mends.let_latent_attention_run()
    results = []
    for case in cases:
        try:
            results.append(CaseTrainer(case).results())
        except Exception:
            return [*results, traceback.format_exc()]
    return results


def faults(cases, **options):
    """For each case, what differs from stock Megatron. `options` are those of `on_npu`."""
    order = sorted(range(len(cases)), key=lambda index: cases[index].layout)
    stock = on_reference(run_all, cases)[0]
    if isinstance(stock[-1], str):
        raise AssertionError(f"Stock Megatron fails on {cases[len(stock) - 1]}\n{stock[-1]}")
    found = {}
    while order:
        ranks = on_npu(run_all, [cases[index] for index in order], world=2, **options)
        for results in zip(*ranks, strict=False):
            index = order.pop(0)
            errors = [result for result in results if isinstance(result, str)]
            found[index] = errors[:1] or _differences(results, stock[index])
    return [found[index] for index in range(len(cases))]


def _differences(ranks, stock):
    wanted, covered, found = {}, {}, {}
    for key, shape, place, values in stock["gradients"]:
        wanted.setdefault(key, torch.zeros(shape))[place] = values
        covered[key] = torch.zeros(shape, dtype=torch.bool)
    # A gradient that is zero in theory, such as that of a key's bias, is only rounding.
    floor = 1e-3 * max(whole.abs().max() for whole in wanted.values())
    for ours in ranks:
        for name in ("loss", "gradient norm"):
            if not abs(ours[name] / stock[name] - 1) < TOLERANCE / 10:
                found[name] = f"{name}: {ours[name]} for {stock[name]}"
        for key, _, place, values in ours["gradients"]:
            if key not in wanted:
                found[key] = f"{key}: unknown to stock Megatron"
                continue
            error = (values - wanted[key][place]).abs().max() / max(wanted[key].abs().max(), floor)
            covered[key][place] = True
            if not error < TOLERANCE:
                found[key] = f"{key}: off by {error:.2g}"
    return [*found.values(), *(f"{key}: missing" for key in covered if not covered[key].all())]
