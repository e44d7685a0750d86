"""Where the parameters of each of our layers are born, and how those born on meta get values."""

import functools
import math

import pytest
import torch

from tests.support import gpt
from tests.support.ranks import on_npu

# The TransformerEngine spec, and its layers with it, start at that release.
pytestmark = pytest.mark.megatron(since="0.13")

LINEARS = [
    "TEColumnParallelLinear",
    "TERowParallelLinear",
    "TELayerNormColumnParallelLinear",
    "TELinear",
]
EXPERTS = ["TEColumnParallelGroupedLinear", "TERowParallelGroupedLinear"]
LINEARS_2D = ["UpLinear2D", "DownLinear2D", "ProjectionLinear2D", "FusedUpLinear2D"]
NORMS = ["LayerNorm", "RMSNorm", "LayerNorm2D", "RMSNorm2D"]
LAYERS = LINEARS + EXPERTS + LINEARS_2D + NORMS


def build(name, **settings):
    from megatron.core.extensions.transformer_engine import TENorm

    from npu_adapter.mcore.te import experts
    from npu_adapter.mcore.te import linear as te_linear
    from npu_adapter.patches.features.tp_2d import linear

    settings["normalization"] = "RMSNorm" if "RMS" in name else "LayerNorm"
    config = gpt.transformer_config(gpt.Job(tp=2, config={"sequence_parallel": True, **settings}))
    if name.endswith("2D"):
        vars(config).update(tp_2d=True, tp_x=1, tp_y=2)
    if name in NORMS:
        return TENorm(config, 8)
    options = {"config": config, "init_method": config.init_method}
    options |= {"bias": True, "skip_bias_add": False}
    if name in EXPERTS:
        return getattr(experts, name)(2, 8, 12, **options)
    if name in LINEARS_2D:
        return getattr(linear, name)(8, 12, **options)
    own = {
        "TELinear": {"parallel_mode": "duplicated"},
        "TERowParallelLinear": {"input_is_parallel": True},
    }
    return getattr(te_linear, name)(8, 12, **options, **own.get(name, {"stride": 2}))


def seed():
    from megatron.core import tensor_parallel

    torch.manual_seed(3)
    tensor_parallel.model_parallel_cuda_manual_seed(3)


def describe(layer):
    parameters = dict(layer.named_parameters())
    return {
        "class": type(layer).__name__,
        "devices": {p.device.type for p in parameters.values()},
        "marks": {name: dict(vars(p)) for name, p in parameters.items()},
        "values": {name: None if p.is_meta else p.tolist() for name, p in parameters.items()},
    }


def materialize(module):
    """As Megatron-FSDP does."""
    module.to_empty(device="npu", recurse=False)
    module.reset_parameters()


def three_states(name, on_host):
    settings = {"use_cpu_initialization": on_host, "layernorm_zero_centered_gamma": on_host}
    seed()
    direct = describe(build(name, **settings))
    layer = build(name, init_model_with_meta_device=True, **settings)
    on_meta = describe(layer)
    seed()
    materialize(layer)
    return direct, on_meta, describe(layer)


def all_layers():
    gpt.start_megatron(tp=2)
    return {(name, host): three_states(name, host) for name in LAYERS for host in (False, True)}


@functools.cache
def states_by_rank():
    return on_npu(all_layers, world=2)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_born_where_the_config_says_and_resets_as_it_is_built(name, on_host):
    for states in states_by_rank():
        direct, on_meta, materialized = states[name, on_host]
        assert direct["class"] == name
        assert direct["devices"] == {"cpu" if on_host else "npu"}
        assert (on_meta["devices"], materialized["devices"]) == ({"meta"}, {"npu"})
        assert all(direct["marks"].values())
        assert on_meta["marks"] == direct["marks"] == materialized["marks"]
        assert materialized["values"] == direct["values"]


class MaterializingTrainer(gpt.Trainer):
    def build_gpt(self):
        model = super().build_gpt()
        for module in model.modules():
            if any(p.is_meta for p in module.parameters(recurse=False)):
                materialize(module)
        return model


def train(job):
    return MaterializingTrainer(job).run(3)


@pytest.mark.parametrize(
    "settings",
    [
        {"sequence_parallel": True, "num_moe_experts": 2, "moe_grouped_gemm": True},
        {"tp_2d": True, "tp_x": 2, "tp_y": 1},
    ],
    ids=["experts", "2d"],
)
@pytest.mark.deterministic
def test_a_model_born_on_meta_trains_like_any_other(settings):
    """The trainer gives both the same weights, so this shows that no mark was lost."""
    job = gpt.Job(tp=2, spec="te", batch=1, config=settings)
    on_meta = job.but(config={**settings, "init_model_with_meta_device": True})
    assert on_npu(train, on_meta, world=2) == on_npu(train, job, world=2)


class MegatronFsdpTrainer(gpt.Trainer):
    def __init__(self, job):
        from megatron.core import distributed
        from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

        self.job, self.step, self.config = job, 0, gpt.transformer_config(job)
        self.config.finalize_model_grads_func = distributed.finalize_model_grads
        gpt.start_megatron()
        with torch.device("meta"):
            model = self.build_gpt()
        assert model.decoder.layers[0].mlp.linear_fc1.weight.is_meta
        sharding = distributed.DistributedDataParallelConfig(
            use_megatron_fsdp=True,
            use_distributed_optimizer=True,
            data_parallel_sharding_strategy="optim_grads_params",
        )
        self.model = FullyShardedDataParallel(self.config, sharding, model)
        self.optimizer = self.build_optimizer()


def train_under_megatron_fsdp(job):
    return MegatronFsdpTrainer(job).run(6)["losses"]


def test_megatron_fsdp_materializes_our_layers_and_trains_them():
    config = {"init_model_with_meta_device": True}
    job = gpt.Job(spec="te", distributed_optimizer=True, config=config)
    losses, _ = on_npu(train_under_megatron_fsdp, job, world=2)
    assert losses[0] == pytest.approx(math.log(job.vocabulary), abs=0.1)
    assert losses[-1] < losses[0] - 0.3
