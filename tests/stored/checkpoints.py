"""Tiny jobs that a release saves halfway and today's code resumes. It also runs on releases.

State is told by each parameter's name, so that it depends on neither the order of the parameters
nor their shares among data-parallel ranks. Add cases, but change none that is recorded.
"""

import hashlib
import inspect
import os
import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from torch.distributed.tensor import DTensor

from tests.support import fsdp, gpt, pretrain
from tests.support.checkpoints import Resumable
from tests.support.gpt import Job
from tests.support.ranks import on_npu

BEFORE, AFTER = 2, 3
_SIZES = {"num_layers": 1, "hidden_size": 8, "ffn_hidden_size": 8, "num_attention_heads": 2}
_BIASES = {**_SIZES, "add_bias_linear": True}
_EXPERTS = {
    "num_moe_experts": 3,
    "moe_ffn_hidden_size": 4,
    "moe_grouped_gemm": True,
    # Every token goes to every expert, so no change of rounding can send it to another.
    "moe_router_topk": 3,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_load_balancing_type": "none",
}
_SMALL = Job(sequence=8, vocabulary=16, batch=2, optimizer={"lr": 2e-2})
_MODELS = {
    "local": _SMALL.but(llama=False, config=_SIZES),
    "te_bf16": _SMALL.but(spec="te", dtype=torch.bfloat16, config=_BIASES),
    "experts": _SMALL.but(spec="te", config={**_BIASES, **_EXPERTS}),
    "experts_bf16": _SMALL.but(spec="te", dtype=torch.bfloat16, config={**_BIASES, **_EXPERTS}),
    "2d": _SMALL.but(tp=2, config={**_BIASES, "tp_2d": True, "tp_x": 1, "tp_y": 2}),
    "2d_te": _SMALL.but(tp=2, spec="te", config={**_BIASES, "tp_2d": True, "tp_x": 2, "tp_y": 1}),
}
_TE = _SMALL.but(spec="te", config=_SIZES)
_BF16 = _TE.but(dtype=torch.bfloat16)
# Two groups with one rate: the embedding's copy steps alike in either.
_DECOUPLED = {**_SMALL.optimizer, "decoupled_lr": 2e-2, "decoupled_min_lr": 1e-3}
_PIPELINE = {"pp": 2, "config": {**_SIZES, "num_layers": 2, "mtp_num_layers": 1}}
_HALVES = {"exp_avg_dtype": torch.float16, "exp_avg_sq_dtype": torch.float16}
_PRECISION = {**_SMALL.optimizer, "use_precision_aware_optimizer": True, **_HALVES}


def _spread_experts(tp, ep, etp, grouped):
    groups = {"expert_tensor_parallel_size": etp}
    config = {**_SIZES, **_EXPERTS, **groups, "num_moe_experts": 2, "moe_router_topk": 2}
    config.update(expert_model_parallel_size=ep, moe_grouped_gemm=grouped)
    # Biases wherever the recorded releases can train them.
    config.update(sequence_parallel=tp > 1, add_bias_linear=etp == 1 and (grouped or tp == 1))
    return _TE.but(tp=tp, spec="te" if grouped else "local", config=config, groups=groups)


#: Rarer jobs, each in the formats that a change of its groups or buffers would break.
_RARE = {
    "mtp": (_TE.but(**_PIPELINE, optimizer=_DECOUPLED), "plain plain_torch dp_reshardable"),
    "mtp_tied_bf16": (
        _BF16.but(**_PIPELINE, optimizer=_DECOUPLED),
        "plain_torch distributed_torch",
    ),
    "mixed_bf16": (_BF16, "dp_reshardable fully_reshardable distributed_torch"),
    "half_moments_bf16": (_BF16.but(optimizer=_PRECISION), "dp_reshardable"),
    "swap_bf16": (_BF16.but(config={**_SIZES, "swap_optimizer": True}), "dp_reshardable"),
    "etp1_sequential": (_spread_experts(2, 1, 1, grouped=False), "distributed_torch"),
    "etp1_grouped": (_spread_experts(2, 1, 1, grouped=True), "dp_reshardable"),
    "etp2_sequential": (_spread_experts(1, 1, 2, grouped=False), "plain_torch"),
    "etp2_grouped": (_spread_experts(1, 1, 2, grouped=True), "dp_reshardable"),
    "ep2_sequential": (_spread_experts(1, 2, 1, grouped=False), "dp_reshardable"),
    "ep2_grouped": (_spread_experts(1, 2, 1, grouped=True), "plain_torch"),
}
RARE_CASES = [f"{model}-{form}" for model, (_, forms) in _RARE.items() for form in forms.split()]
#: Whether the optimizer is distributed, and its sharding.
_FORMATS = {
    "plain": (False, None),
    "plain_torch": (False, "torch"),
    "dp_reshardable": (True, "dp_reshardable"),
    "fully_reshardable": (True, "fully_reshardable"),
    "distributed_torch": (True, "torch"),
}
_FSDP2_FLAGS = f"""{pretrain.LLAMA} --use-torch-fsdp2 --no-gradient-accumulation-fusion
    --num-layers 1 --hidden-size 8 --ffn-hidden-size 8 --num-attention-heads 2 --lr 2e-2
    --global-batch-size 2 --train-iters {BEFORE + AFTER}"""
CASES = [
    *(f"{model}-{form}" for model in _MODELS for form in _FORMATS),
    *("fsdp2-to_megatron", "pretrain_fsdp2-torch_dist", "pretrain_fsdp2-torch_dcp"),
    *RARE_CASES,
]


class _Predicting(Resumable):
    """Multi-token prediction, for which the last stage has a copy of the embedding."""

    tied = False

    def build_gpt(self):
        from megatron.core.models import gpt as models
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec

        block = get_gpt_mtp_block_spec(self.config, self.layer_spec(), use_transformer_engine=True)
        options = {"mtp_block_spec": block, "share_embeddings_and_output_weights": self.tied}
        with mock.patch.object(models, "GPTModel", partial(models.GPTModel, **options)):
            return super().build_gpt()


class _Tied(_Predicting):
    tied = True

    def __init__(self, job):
        with mock.patch.object(gpt, "fill_weights"):  # It needs a sharded state, which some lack.
            super().__init__(job)


class _Mixed(Resumable):
    """An fp32 parameter for each rank, in a group with 16-bit ones of their size."""

    def distribute(self, module):
        norm = module.decoder.final_layernorm
        norm.gain = torch.nn.Parameter(torch.ones_like(norm.weight, dtype=torch.float32))
        norm.shift = torch.nn.Parameter(torch.zeros_like(norm.gain))
        norm.register_forward_hook(lambda norm, _, x: (x * norm.gain + norm.shift).to(x.dtype))
        with mock.patch.object(module, "bfloat16", lambda: module):
            return super().distribute(module)


_TRAINERS = {"mtp": _Predicting, "mtp_tied_bf16": _Tied, "mixed_bf16": _Mixed}


def run(case, folder, resume):
    """Return the state at the checkpoint `folder/case`, and the losses of the steps after it."""
    in_pretrain = case.startswith("pretrain")
    options = {"world": 2, "init": not in_pretrain, "training": in_pretrain}
    ranks = on_npu(_in_rank, case, folder, resume, deterministic=True, **options)
    pieces, state = defaultdict(dict), {}
    for entries, _ in ranks:
        for key, start, value in entries:
            if isinstance(value, torch.Tensor):
                assert torch.equal(pieces[key].setdefault(start, value), value), key
            else:
                assert state.setdefault(key, value) == value, key
    for key, by_start in pieces.items():
        whole = torch.cat([by_start[start] for start in sorted(by_start)])
        state[key] = hashlib.sha256(whole.view(torch.uint8).numpy()).hexdigest()[:12]
    return {"state": state, "losses": ranks[0][1]}


def _in_rank(case, folder, resume):
    os.chdir(folder)  # Checkpoints hold the path that they were given.
    model, form = case.split("-")
    if model == "fsdp2":
        return _parallelize(Path(case), resume)
    if model == "pretrain_fsdp2":
        return _pretrain(Path(case), form, resume)
    distributed, sharding = _FORMATS[form]
    job = _MODELS.get(model) or _RARE[model][0]
    trainer = _TRAINERS.get(model, Resumable)(job.but(distributed_optimizer=distributed))
    if resume:
        trainer.load(case, sharding)
    else:
        trainer.run(BEFORE)
        trainer.save(case, sharding)
    return list(_megatron_state(trainer.gpt, trainer.optimizer)), trainer.run(AFTER)["losses"]


def _parallelize(folder, resume):
    from torch.distributed.checkpoint import state_dict as dcp

    from npu_adapter.checkpoint import from_megatron, to_megatron

    model, mesh = fsdp.sharded(fsdp.Toy(width=8, layers=1))
    adam = fsdp.adam(model)
    if not resume:
        fsdp.train(model, mesh, range(BEFORE), adam)
    like = {"model": model.state_dict(), "optimizer": dcp.get_optimizer_state_dict(model, adam)}
    sharded = {name: to_megatron(part, prefix=f"{name}.") for name, part in like.items()}
    if resume:
        loaded = from_megatron(fsdp.load(sharded, folder), like)
        model.load_state_dict(loaded["model"])
        dcp.set_optimizer_state_dict(model, adam, loaded["optimizer"])
    else:
        fsdp.save(sharded, folder)
    state = [e for name, p in model.named_parameters() for e in _adam_state(name, adam, p, 0)]
    return state, fsdp.train(model, mesh, range(BEFORE, BEFORE + AFTER), adam)[::2]


def _pretrain(folder, form, resume):
    from megatron.training import get_args, training

    state, train_step = [], training.train_step

    def observed_step(*args, **kwargs):
        given = inspect.signature(train_step).bind(*args, **kwargs).arguments
        if get_args().curr_iteration == BEFORE:
            state.extend(_megatron_state(given["model"][0], given["optimizer"]))
            get_args().save = None
        return train_step(*args, **kwargs)

    training.train_step = observed_step
    flags = f"--load {folder}" if resume else f"--save {folder} --save-interval {BEFORE}"
    flags += f" {_FSDP2_FLAGS} --ckpt-format {form} {pretrain.PLAIN * (form == 'torch_dcp')}"
    data = Path("data")
    data.mkdir(exist_ok=True)
    report = pretrain.pretrain_here(data, flags.split())
    shutil.rmtree(data, ignore_errors=True)
    assert not resume or report["iterations"][0] == BEFORE + 1
    return state, report["losses"][-AFTER:]


def _megatron_state(model, optimizer):
    """Yields a key, where in the flat tensor this rank's piece starts, and the piece."""
    for name, parameter in model.named_parameters():
        name = f"{_place(name)} {name}"
        yield f"{name} value", 0, _flat(parameter)
        for member in getattr(optimizer, "chained_optimizers", [optimizer]):
            main, start = getattr(parameter, "main_param", parameter), 0
            if hasattr(member, "model_param_group_index_map"):
                if parameter not in member.model_param_group_index_map:
                    continue
                main = _shard(member, parameter)
                start = member._get_model_param_range_map(parameter)["param"].start
            yield from _adam_state(name, member.optimizer, main, start)


def _place(name):
    from megatron.core import parallel_state as ranks

    tp, pp = ranks.get_tensor_model_parallel_rank(), ranks.get_pipeline_model_parallel_rank()
    ep = 0
    if ".experts." in name:
        tp, ep = ranks.get_expert_tensor_parallel_rank(), ranks.get_expert_model_parallel_rank()
    return f"tp{tp}" + f"pp{pp}" * bool(pp) + f"ep{ep}" * bool(ep)


def _shard(optimizer, parameter):
    """Megatron's own map is wrong in a group of mixed types."""
    group, _ = optimizer.model_param_group_index_map[parameter]
    params = [*optimizer.model_fp32_groups[group], *optimizer.model_float16_groups[group]]
    index = [id(param) for param in params].index(id(parameter))
    return optimizer.optimizer.param_groups[group]["params"][index]


def _adam_state(name, adam, main, start):
    for group in adam.param_groups:
        if any(main is parameter for parameter in group["params"]):
            state = {"param": main, **adam.state[main]}
            if hasattr(adam, "wide_state"):
                state.update(adam.wide_state(main))
            yield f"{name} main", start, _flat(state["param"])
            yield f"{name} exp_avg", start, _flat(state["exp_avg"])
            yield f"{name} exp_avg_sq", start, _flat(state["exp_avg_sq"])
            yield f"{name} step", start, int(state["step"] if "step" in state else group["step"])
            yield f"{name} settings", start, [float(group["lr"]), float(group["weight_decay"])]


def _flat(tensor):
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return whole.detach().to("cpu", copy=True).flatten()
