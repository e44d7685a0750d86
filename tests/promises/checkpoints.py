"""Tiny jobs that a release saves halfway and today's code resumes. It also runs on releases.

State is told by each parameter's name, so that it depends on neither the order of the parameters
nor their shares among data-parallel ranks. Add cases, but change none that is recorded.
"""

import hashlib
import inspect
import os
import shutil
from collections import defaultdict
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from tests.support import fsdp, pretrain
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
]


def run(case, folder, resume):
    """Return the state at the checkpoint `folder/case`, and the losses of the steps after it."""
    in_pretrain = case.startswith("pretrain")
    options = {"world": 2, "init": not in_pretrain, "training": in_pretrain}
    ranks = on_npu(_in_rank, case, folder, resume, **options)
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
    trainer = Resumable(_MODELS[model].but(distributed_optimizer=distributed))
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
    from megatron.core import parallel_state

    for name, parameter in model.named_parameters():
        name = f"tp{parallel_state.get_tensor_model_parallel_rank()} {name}"
        yield f"{name} value", 0, _flat(parameter)
        for member in getattr(optimizer, "chained_optimizers", [optimizer]):
            main, start = getattr(parameter, "main_param", parameter), 0
            if hasattr(member, "model_param_group_index_map"):
                if parameter not in member.model_param_group_index_map:
                    continue
                group, index = member.model_param_group_index_map[parameter]
                main = member.optimizer.param_groups[group]["params"][index]
                start = member._get_model_param_range_map(parameter)["param"].start
            yield from _adam_state(name, member.optimizer, main, start)


def _adam_state(name, adam, main, start):
    for group in adam.param_groups:
        if any(main is parameter for parameter in group["params"]):
            state = adam.state[main]
            yield f"{name} main", start, _flat(main)
            yield f"{name} exp_avg", start, _flat(state["exp_avg"])
            yield f"{name} exp_avg_sq", start, _flat(state["exp_avg_sq"])
            yield f"{name} step", start, int(state["step"] if "step" in state else group["step"])
            yield f"{name} settings", start, [float(group["lr"]), float(group["weight_decay"])]


def _flat(tensor):
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return whole.detach().to("cpu", copy=True).flatten()
