"""Reference: stock Megatron's local spec from the same weights, since it cannot build this spec
without TransformerEngine. The expected names are those of TransformerEngine's modules and of
Megatron's extension for them.
"""

import functools

import pytest
import torch

from tests.support import gpt, specs
from tests.support.checkpoints import assert_same
from tests.support.rank import device, megatron_release
from tests.support.ranks import RankFailure, on_npu, on_reference

pytestmark = pytest.mark.megatron(since="0.13")

SPLIT = {"sequence_parallel": True}
FUSED = {"moe_grouped_gemm": True, "gradient_accumulation_fusion": True}


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    @functools.cache
    def run(model, dtype=torch.float32):
        folder = str(tmp_path_factory.mktemp(model))
        return folder, on_reference(
            specs.train, specs.MODELS[model].but(dtype=dtype), None, folder
        )[0]

    return run


@pytest.mark.parametrize(
    ("model", "tp", "settings"),
    [
        ("gpt", 2, SPLIT),
        pytest.param("gpt", 2, {}, marks=pytest.mark.slow),
        ("llama", 1, {"gradient_accumulation_fusion": True}),
        ("moe", 2, {**SPLIT, "moe_shared_expert_overlap": True}),
        pytest.param("moe", 1, {**FUSED, "expert_model_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("mla", 2, {**SPLIT, **FUSED}, marks=pytest.mark.megatron(since="0.14")),
        # 0.13 splits the down projections, and then loses part of their gradient.
        pytest.param("mla", 1, FUSED, marks=pytest.mark.megatron(until="0.13")),
    ],
)
def test_it_trains_as_stock_megatrons_local_spec(stock, model, tp, settings):
    weights, expected = stock(model)
    job = specs.configured(specs.MODELS[model].but(spec="te", tp=tp), **settings)
    found = on_npu(
        specs.train, job, weights, world=tp * settings.get("expert_model_parallel_size", 1)
    )[0]
    assert found["losses"] == pytest.approx(expected["losses"], rel=1e-5)
    assert found["grad_norms"] == pytest.approx(expected["grad_norms"], rel=1e-4)


def test_it_trains_as_stock_megatron_in_bf16(stock):
    weights, expected = stock("llama", torch.bfloat16)
    job = specs.MODELS["llama"].but(spec="te", dtype=torch.bfloat16)
    found = on_npu(specs.train, job, weights)[0]
    assert found["losses"] == pytest.approx(expected["losses"], rel=3e-3)
    assert found["grad_norms"] == pytest.approx(expected["grad_norms"], rel=2e-2)


def names(job):
    from megatron.core.dist_checkpointing.dict_utils import nested_values

    trainer = specs.Trainer(job)
    return (
        [name for name, _ in trainer.gpt.named_parameters()],
        {key: value for key, value in trainer.gpt.state_dict().items() if "_extra" in key},
        {shard.key for shard in nested_values(trainer.sharded_weights())},
    )


def below(prefix, keys):
    return [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]


def test_a_dense_model_has_transformer_engines_names_order_and_extra_state():
    parameters, extra, sharded = on_npu(names, specs.MODELS["gpt"].but(spec="te"))[0]
    plain, fused = ["weight", "bias"], ["layer_norm_weight", "layer_norm_bias", "weight", "bias"]
    linears = {
        "self_attention.linear_proj": plain,
        "self_attention.linear_qkv": fused,
        "mlp.linear_fc1": fused,
        "mlp.linear_fc2": plain,
    }
    weights = [f"{linear}.{name}" for linear, own in linears.items() for name in own]
    entries = {f"{linear}._extra_state" for linear in linears}
    assert below("decoder.layers.0.", parameters) == weights
    in_attention = "self_attention.core_attention._extra_state"
    assert set(below("decoder.layers.0.", extra)) == {*entries, in_attention}
    assert set(below("decoder.layers.", sharded)) - {in_attention} == {*weights, *entries}
    assert "decoder.final_layernorm._extra_state" in sharded
    for key in below("decoder.", extra):
        assert (extra[f"decoder.{key}"].dtype, extra[f"decoder.{key}"].shape) == (torch.uint8, (0,))


def test_mla_and_experts_have_transformer_engines_names():
    job = specs.configured(specs.MODELS["mla"].but(spec="te"), moe_grouped_gemm=True)
    parameters, _, sharded = on_npu(names, job)[0]
    assert below("decoder.layers.1.self_attention.", parameters) == [
        "linear_proj.weight",
        "linear_q_down_proj.weight",
        "linear_q_up_proj.layer_norm_weight",
        "linear_q_up_proj.weight",
        "linear_kv_down_proj.weight",
        "linear_kv_up_proj.layer_norm_weight",
        "linear_kv_up_proj.weight",
    ]
    assert below("decoder.layers.1.mlp.experts.", parameters) == [
        f"linear_fc{layer}.weight{expert}" for layer in (1, 2) for expert in range(4)
    ]
    assert {
        "0.input_layernorm.weight",
        "0.mlp.linear_fc1.layer_norm_weight",
        "1.self_attention.linear_kv_down_proj._extra_state",
        "1.pre_mlp_layernorm.weight",
        "1.pre_mlp_layernorm._extra_state",
        "1.mlp.experts.experts.linear_fc1.weight",
        "1.mlp.experts.experts.linear_fc1._extra_state",
    } <= set(below("decoder.layers.", sharded))


def as_a_framework_uses_the_layers():
    from megatron.core.extensions import transformer_engine as te

    gpt.start_megatron(tp=2)
    job = gpt.Job(tp=2, config={"perform_initialization": False})
    sizes = {"config": gpt.transformer_config(job), "init_method": torch.nn.init.normal_}
    sizes |= {"bias": True, "skip_bias_add": False}
    fused = te.TELayerNormColumnParallelLinear(32, 8, gather_output=False, is_expert=False, **sizes)
    row = te.TERowParallelLinear(32, 8, input_is_parallel=True, is_expert=False, **sizes)
    assert isinstance(row, te.TELinear) and not isinstance(fused, te.TELinear)
    assert (fused.in_features, fused.out_features, fused.parallel_mode) == (32, 4, "column")
    assert (row.in_features, row.out_features, row.parallel_mode) == (16, 8, "row")
    # Gradient norms and weight bridges go by these marks.
    assert (fused.weight.tensor_model_parallel, fused.weight.partition_dim) == (True, 0)
    assert (row.weight.tensor_model_parallel, row.weight.partition_dim) == (True, 1)

    x = torch.randn(3, 1, 32, device=device())
    weights = {name: torch.randn_like(value) for name, value in fused.named_parameters()}
    fp8_scales = torch.ones(9, dtype=torch.uint8)
    fused.load_state_dict({**weights, "_extra_state": fp8_scales}, assign=True)
    fused.return_layernorm_output = True
    (output, normed), _ = fused(x)

    sizes["config"].perform_initialization = True
    whole = te.TELinear(
        32, 8, parallel_mode="duplicated", skip_weight_param_allocation=False, **sizes
    )
    return x, weights, output, normed, whole.weight


def test_the_layers_serve_weight_bridges_and_lora_wrappers():
    first, second = on_npu(as_a_framework_uses_the_layers, world=2)
    x, weights, output, normed, whole = first
    expected = torch.nn.functional.rms_norm(x, (32,), weights["layer_norm_weight"], 1e-5)
    torch.testing.assert_close(normed, expected)
    torch.testing.assert_close(output, expected @ weights["weight"].t() + weights["bias"])
    assert whole.std() > 0.5 and torch.equal(whole, second[-1])


def layer_options(**settings):
    config = gpt.transformer_config(gpt.Job(tp=2, config=settings))
    return {"config": config, "init_method": torch.nn.init.normal_, "bias": True}


def grouped_surface():
    from megatron.core.extensions import transformer_engine as te

    gpt.start_megatron(tp=2)
    options = {**layer_options(), "skip_bias_add": False, "is_expert": True}
    layers = [
        te.TEColumnParallelGroupedLinear(2, 6, 8, **options),
        te.TERowParallelGroupedLinear(2, 6, 8, **options),
        te.TEGroupedLinear(2, 6, 8, parallel_mode=None, **options),
    ]
    assert all(isinstance(layer, te.TEGroupedLinear) for layer in layers)
    assert list(dict(layers[0].named_parameters())) == ["weight0", "bias0", "weight1", "bias1"]

    whole = layers[2]
    stacked = {"weight": torch.randn(2, 8, 6), "bias": torch.randn(2, 8)}
    whole.load_state_dict(stacked)
    x = torch.randn(5, 6)
    expected = torch.cat(
        [rows @ w.T + b for rows, w, b in zip(x.split([2, 3]), *stacked.values(), strict=True)]
    )
    torch.testing.assert_close(whole(x.to(device()), torch.tensor([2, 3]))[0].cpu(), expected)

    # As mcore-bridge does.
    te.TEGroupedLinear.sharded_state_dict = lambda self, metadata: self._sharded_state_dict_grouped(
        None, "", (), metadata
    )
    saved = [layer.sharded_state_dict(metadata=gpt.checkpoint_metadata()) for layer in layers]
    return [
        (layer.in_features, layer.out_features, layer.output_size, shards["weight1"].global_shape)
        for layer, shards in zip(layers, saved, strict=True)
    ]


def test_grouped_linears_have_transformer_engines_base_order_and_sizes():
    shape = (2, 8, 6)
    expected = [(6, 4, 8, shape), (3, 8, 8, shape), (6, 8, 8, shape)]
    assert on_npu(grouped_surface, world=2)[0] == expected


def calls_of_megatrons_extension():
    from megatron.core.extensions import transformer_engine as te

    gpt.start_megatron()
    options = {**layer_options(), "bias": True, "skip_bias_add": False, "is_expert": False}
    whole = {**options, "skip_weight_param_allocation": False, "symmetric_ar_type": None}
    linears = [
        *(te.TELinear(8, 8, parallel_mode=m, **whole) for m in ("column", "row", "duplicated")),
        te.TELayerNormColumnParallelLinear(8, 8, gather_output=False, **options),
    ]
    x = torch.ones(2, 1, 8, device="npu")
    for linear in linears:
        assert linear(x=x)[0].add_(1).shape == x.shape
        assert not linear.will_execute_quantized(False)
        linear.finish_init(None)
    grouped = te.TERowParallelGroupedLinear(2, 8, 8, **{**options, "is_expert": True})
    return ["weight" in "".join(layer.sharded_state_dict()) for layer in (*linears, grouped)]


def test_the_layers_take_the_calls_that_megatrons_extension_takes():
    assert on_npu(calls_of_megatrons_extension)[0] == [True] * 5


def with_gathered_norm_output():
    from megatron.core.extensions import transformer_engine as te

    gpt.start_megatron(tp=2)
    options = layer_options(sequence_parallel=True)
    fused = te.TELayerNormColumnParallelLinear(32, 8, skip_bias_add=True, **options)
    fused.return_layernorm_output = fused.return_layernorm_output_gathered = True
    rank = torch.distributed.get_rank()
    whole, adapters = torch.randn(4, 1, 32), torch.randn(2, 4, 1, 32)
    x = whole.chunk(2)[rank].to(device()).requires_grad_()
    output, bias, normed = fused(x)
    assert bias is fused.bias
    (output.square().sum() + (normed * adapters[rank].to(device())).sum()).backward()

    if megatron_release() >= (0, 14):
        norm, linear = te.split_te_layernorm_column_parallel_linear(fused, fused.config)
        torch.testing.assert_close(linear(norm(x))[0], output)
    return whole, adapters, fused.weight, normed, x.grad, fused.weight.grad


def test_the_gathered_norm_output_carries_every_ranks_gradient():
    whole, adapters, weights, normed, *gradients = zip(
        *on_npu(with_gathered_norm_output, world=2), strict=True
    )
    x, weight = whole[0].requires_grad_(), torch.cat(weights).detach().requires_grad_()
    expected = torch.nn.functional.rms_norm(x, (32,), eps=1e-5)
    ((expected @ weight.T).square().sum() + (expected * adapters[0]).sum()).backward()
    torch.testing.assert_close(normed, (expected, expected))
    for found, reference in zip(gradients, (x.grad, weight.grad), strict=True):
        torch.testing.assert_close(torch.cat(found), reference, rtol=1e-4, atol=1e-4)


def built_on(meta):
    from megatron.core.extensions import transformer_engine as te

    gpt.start_megatron(tp=2)
    options = layer_options(init_model_with_meta_device=meta, sequence_parallel=True)
    options["skip_bias_add"] = False
    layers = torch.nn.ModuleList(
        [
            te.TELayerNormColumnParallelLinear(32, 8, **options),
            *(te.TELinear(32, 8, parallel_mode=m, **options) for m in ("column", "row", None)),
            te.TELinear(32, 8, parallel_mode="duplicated", is_expert=True, **options),
            te.TERowParallelGroupedLinear(2, 32, 8, is_expert=True, **options),
            te.TENorm(options["config"], 32),
        ]
    )
    assert {parameter.is_meta for parameter in layers.parameters()} == {meta}
    if meta:
        # As Megatron-FSDP does. TransformerEngine's linears also leave the meta device unasked.
        layers[1:].to_empty(device=device())
        for layer in layers:
            layer.reset_parameters()
    return {name: (p.detach(), dict(vars(p))) for name, p in layers.named_parameters()}


def test_layers_built_on_the_meta_device_get_the_same_values_and_marks():
    expected = on_npu(built_on, False, world=2)
    assert_same(list(on_npu(built_on, True, world=2)), list(expected))
    assert [expected[0][f"{i}.weight"][0].shape for i in (1, 2, 3)] == [(4, 32), (8, 16), (8, 32)]


def with_multi_token_prediction(spec):
    from megatron.core.transformer import multi_token_prediction

    if spec == "local":
        # From 0.20, stock Megatron tests the layer against classes that need TransformerEngine.
        multi_token_prediction.is_inference_column_parallel_linear = lambda layer: False

    class Trainer(gpt.Trainer):
        def build_gpt(self):
            return gpt.gpt_model(self.job, self.config, self.layer_spec())

        def model_inputs(self, rows):
            return {**super().model_inputs(rows), "loss_mask": torch.ones_like(rows[:, 1:]).float()}

    settings = {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 0.5}
    return Trainer(gpt.Job(spec=spec, batch=1, config=settings)).run(2)


def test_multi_token_prediction_trains_as_stock_megatrons():
    expected = on_reference(with_multi_token_prediction, "local")[0]
    found = on_npu(with_multi_token_prediction, "te")[0]
    assert found["grad_norms"] == pytest.approx(expected["grad_norms"], rel=1e-4)


def bert_and_t5(spec):
    from megatron.core.models.bert import bert_layer_specs
    from megatron.core.models.T5 import t5_spec
    from megatron.core.transformer.transformer_block import TransformerBlock

    gpt.start_megatron()
    config = gpt.transformer_config(gpt.Job(llama=False))
    kind = "with_transformer_engine" if spec == "te" else "local"
    get_bert = getattr(bert_layer_specs, f"get_bert_layer_{kind}_spec", None)
    bert = get_bert() if get_bert else getattr(bert_layer_specs, f"bert_layer_{kind}_spec")
    kind = "transformer_engine_default" if spec == "te" else "local"
    t5 = getattr(t5_spec, f"encoder_model_with_{kind}_spec")()
    x = torch.randn(8, 2, 32, generator=torch.Generator().manual_seed(0)).to(device())
    is_padding = (torch.arange(8) >= torch.tensor([[5], [8]])).to(device())
    outputs = []
    for layer in (bert, t5):
        block = TransformerBlock(config, layer).to(device())
        gpt.fill_weights(block)
        outputs.append(block(x, is_padding[:, None, None].expand(2, 1, 8, 8))[:5])
    return outputs


def test_the_encoders_of_bert_and_t5_match_stock_megatrons():
    torch.testing.assert_close(on_npu(bert_and_t5, "te")[0], on_reference(bert_and_t5, "local")[0])


@pytest.mark.slow
@pytest.mark.megatron(since="0.16")
def test_latent_experts_train_alike_on_one_rank_and_two():
    # Stock Megatron has no local form of these projections.
    job = specs.configured(specs.MODELS["moe"].but(spec="te", steps=2), moe_latent_size=8)
    expected = on_npu(specs.train, job)[0]
    found = on_npu(specs.train, specs.configured(job.but(tp=2), **SPLIT), world=2)[0]
    assert found["grad_norms"] == pytest.approx(expected["grad_norms"], rel=1e-4)


def neighbours():
    import importlib.util

    gpt.train(gpt.Job(spec="te", steps=1, batch=1))
    from megatron.core.extensions.transformer_engine import HAVE_TE

    return HAVE_TE, [importlib.util.find_spec(name) for name in ("transformer_engine", "apex")]


def test_nobody_is_told_that_transformer_engine_or_apex_is_installed():
    assert on_npu(neighbours) == [(False, [None, None])]


def beside_a_transformer_engine():
    import npu_adapter

    npu_adapter.undo("te_spec")
    specs.pretend_transformer_engine()
    npu_adapter.apply("te_spec")
    from megatron.core.extensions import transformer_engine as te

    (status,) = (status for status in npu_adapter.status() if status.name == "te_spec")
    return status.state, status.reason, "npu_adapter" in repr(te.TELinear)


def test_it_stands_aside_for_an_installed_transformer_engine():
    state, reason, is_ours = on_npu(beside_a_transformer_engine, init=False)[0]
    assert (state, is_ours) == ("skipped", False) and "TransformerEngine is installed" in reason


@pytest.mark.slow
def test_off_the_spec_cannot_be_built():
    with pytest.raises(RankFailure, match="NPU_ADAPTER_DISABLE=te_spec"):
        on_npu(gpt.train, gpt.Job(spec="te"), disable=["te_spec"])
