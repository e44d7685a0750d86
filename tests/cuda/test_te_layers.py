"""Reference: what the parameters of real TransformerEngine declare, in te_layers.json.xz.

Megatron 0.18.2 built each model with TransformerEngine 2.12 on a CPU, and did not run it. So this
is no CUDA result. The file has each model's flags, and of the last rank: the parameters in order,
with the marks that are not the default and a sketch of the first values; the keys of
`state_dict()`; and the shards of a checkpoint.
"""

import functools
import json
import lzma
import os
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.cuda import job
from tests.support.gpt import checkpoint_metadata, start_megatron
from tests.support.ranks import compared_with, on_npu

pytestmark = pytest.mark.megatron(since="0.17", until="0.18", training=True)

MARKS = {
    "tensor_model_parallel": False,
    "partition_dim": -1,
    "partition_stride": 1,
    "sequence_parallel": False,
    "allreduce": True,
    "average_gradients_across_tp_domain": False,
}


@functools.cache
def recorded():
    return json.loads(lzma.decompress(Path(__file__).with_name("te_layers.json.xz").read_bytes()))


def declared_by_each(models):
    return {name: declared(flags) for name, flags in models.items()}


def declared(flags):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import apply_factories
    from megatron.training import arguments, global_vars

    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    sys.argv = ["pretrain", *job.BASE.split(), *flags.split(), "--use-cpu-initialization"]
    args = arguments.validate_args(arguments.parse_args())
    args.padded_vocab_size = args.padded_vocab_size or 128 * args.tensor_model_parallel_size
    global_vars.set_args(args)
    if not parallel_state.model_parallel_is_initialized():
        experts = ("expert_model_parallel_size", "expert_tensor_parallel_size")
        start_megatron(args.tensor_model_parallel_size, **{n: getattr(args, n) for n in experts})
    tensor_parallel.model_parallel_cuda_manual_seed(1234)
    torch.manual_seed(1234)
    model = job.gpt_model(own_weights=True)
    shards = model.sharded_state_dict(metadata=checkpoint_metadata())
    apply_factories(shards)
    return {
        "parameters": {name: marks_of(name, weight) for name, weight in model.named_parameters()},
        "state_dict": list(model.state_dict()),
        "sharded": sorted(
            f"{s.key} {list(s.global_shape)} at {list(s.global_offset)} replica {s.replica_id}"
            for s in nested_values(shards)
        ),
    }


def marks_of(name, weight):
    marks = {mark: getattr(weight, mark, default) for mark, default in MARKS.items()}
    dtype = str(weight.dtype).removeprefix("torch.")
    return {
        "shape": list(weight.shape),
        "dtype": dtype,
        **marks,
        "start": job.sketch(name, weight, 1),
    }


def corrected(name, model, has_expert_parallelism):
    """A parameter as we declare it. docs/differences.md gives the reason for each change."""
    declared = MARKS | model["parameters"][name]
    split = {"tensor_model_parallel": True, "partition_dim": 0}
    if not declared["tensor_model_parallel"]:
        declared["partition_dim"] = -1
    if re.search(r"local_experts.*linear_fc2\.weight", name):
        declared["partition_dim"] = 1
    if has_expert_parallelism and re.search(r"\.experts\..*bias", name):
        declared |= split | {"allreduce": False, "sequence_parallel": False}
    if name.endswith("softmax_offset"):
        declared |= split
    return declared


def assert_as_recorded(layout, names):
    compared_with("real TransformerEngine's parameters, built on a CPU and not run")
    models = {name: recorded()["models"][f"{name} {layout}"] for name in names}
    flags = {name: model["flags"] for name, model in models.items()}
    found = on_npu(declared_by_each, flags, world=1 if layout == "one" else 2, training=True)[-1]
    for name, model in models.items():
        ours = found[name]
        assert list(ours["parameters"]) == list(model["parameters"]), name
        assert ours["state_dict"] == model["state_dict"], name
        # The norm that the patch mla_down_proj_fusion adds to a checkpoint.
        added = [s for s in ours["sharded"] if name == "mla_fused_down" and "input_layernorm" in s]
        assert ours["sharded"] == sorted(model["sharded"] + added), name
        same_draws = True
        for key, parameter in ours["parameters"].items():
            wanted = corrected(key, model, layout == "tp_sp_ep")
            start = wanted.pop("start", None)  # TransformerEngine leaves a sink uninitialised.
            # From the first split grouped expert on, it draws other numbers: see the last test.
            same_draws &= not (layout == "tp_sp" and ".experts.linear_fc" in key)
            first_values = parameter.pop("start")
            assert parameter == wanted, f"{name}: {key}"
            if start and same_draws:
                assert first_values == pytest.approx(start, abs=1e-5), f"{name}: {key}"


def test_three_models_declare_what_transformer_engine_does():
    assert_as_recorded("tp_sp_ep", ["moe_defaults", "gpt_oss", "deepseek"])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["one", "tp", "tp_sp", "tp_sp_ep"])
def test_every_model_declares_what_transformer_engine_does(layout):
    names = [key.split()[0] for key in recorded()["models"] if key.split()[1] == layout]
    assert names
    assert_as_recorded(layout, names)


@pytest.mark.slow
def test_splitting_grouped_experts_changes_its_first_weights_and_not_ours():
    """Its experts draw only their own shards, which moves every later draw, such as a router's."""
    split, router = recorded()["models"]["moe tp_sp"], "decoder.layers.1.mlp.router.weight"
    whole = f"{recorded()['models']['moe one']['flags']} --padded-vocab-size 256"
    ours_whole, ours_split = (
        on_npu(declared, flags, world=world, training=True)[-1]["parameters"][router]["start"]
        for flags, world in ((whole, 1), (split["flags"], 2))
    )
    assert ours_split == ours_whole != pytest.approx(split["parameters"][router]["start"], abs=1e-3)
