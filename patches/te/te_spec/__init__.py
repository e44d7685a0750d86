"""Megatron's default layer spec, which verl and ms-swift hard-code, names TransformerEngine's
modules and cannot be built without that package. Our layers take their place in Megatron's
extension module, and in the modules that bind those names only when the package imports. Megatron
still knows that TransformerEngine is absent, so every other path that needs it stays off.

Retire it when a TransformerEngine for the NPU comes with torch_npu.
"""

from npu_adapter.mcore.te.installed import (
    ANY_VERSION,
    OFFERED_VERSION,
    decline_beside_transformer_engine,
)
from npu_adapter.patching import (
    Patch,
    StandIn,
    Target,
    around,
    constant,
    deferred,
    instead,
    returning,
)

_CORE = "megatron.core"
_EXTENSION = f"{_CORE}.extensions.transformer_engine"
_PROVIDER = f"{_EXTENSION}_spec_provider"
_SPECS = f"{_CORE}.models.gpt.gpt_layer_specs"
_HETEROGENEOUS = "models.gpt.heterogeneous.heterogeneous_layer_specs"

_COLUMN, _ROW = "TEColumnParallelLinear", "TERowParallelLinear"
_NORM_COLUMN, _ATTENTION = "TELayerNormColumnParallelLinear", "TEDotProductAttention"

_LAYERS = [
    "npu_adapter.mcore.te.linear:TELinear",
    "npu_adapter.mcore.te.linear:TEColumnParallelLinear",
    "npu_adapter.mcore.te.linear:TERowParallelLinear",
    "npu_adapter.mcore.te.linear:TELayerNormColumnParallelLinear",
    f"{__name__}.te_attention:TEDotProductAttention",
    "npu_adapter.mcore.te.experts:TEGroupedLinear",
    "npu_adapter.mcore.te.experts:TEColumnParallelGroupedLinear",
    "npu_adapter.mcore.te.experts:TERowParallelGroupedLinear",
]

# Module, the names that it leaves unbound, and the first and last release in which it does.
_GUARDED = [
    ("models.gpt.gpt_layer_specs", ["TESpecProvider", "TENorm"], "0.13", "0.19"),
    ("models.gpt.moe_module_specs", ["TESpecProvider"], "0.13", "0.15"),
    ("models.gpt.experimental_attention_variant_module_specs", ["TESpecProvider"], "0.16", "0.19"),
    ("models.bert.bert_layer_specs", [_NORM_COLUMN, _ROW, _ATTENTION], "0.13", "0.19"),
    ("models.T5.t5_spec", [_NORM_COLUMN, _COLUMN, _ROW, _ATTENTION, "TENorm"], "0.13", "0.19"),
    (_HETEROGENEOUS, [_NORM_COLUMN, _ROW, _ATTENTION, "TENorm"], "0.13", "0.19"),
    ("transformer.multi_token_prediction", ["TESpecProvider"], "0.13", "0.19"),
    ("transformer.multi_latent_attention", ["TELinear", _COLUMN, _NORM_COLUMN], "0.17", None),
    ("transformer.attention", ["TENorm"], "0.18", None),
    ("transformer.moe.moe_layer", ["TELinear"], "0.16", None),
    ("transformer.moe.moe_layer", ["TENorm"], "0.20", None),
]

PATCH = Patch(
    "te_spec",
    "Builds Megatron's TransformerEngine spec on our layers, with TransformerEngine's names.",
    [
        *(Target(f"{_EXTENSION}:{path.partition(':')[2]}", instead(path)) for path in _LAYERS),
        Target(f"{_EXTENSION}:TENorm", deferred("npu_adapter.mcore.te.norm_classes:te_norm_class")),
        *(
            Target(
                f"{_CORE}.{module}:{name}",
                instead(f"{_PROVIDER if 'Spec' in name else _EXTENSION}:{name}"),
                since=since,
                until=until,
                create=True,
            )
            for module, names, since, until in _GUARDED
            for name in names
        ),
        Target(
            f"{_CORE}.transformer.transformer_block:_get_block_submodules(config, spec, ...)",
            around(f"{__name__}.logic:final_norm_follows_layers"),
        ),
        Target(
            f"{_CORE}.transformer.multi_latent_attention:QuantizedTensor",
            instead(f"{__name__}.logic:QuantizedTensor"),
            since="0.20",
        ),
        *(
            Target(
                f"{_CORE}.{module}:{_NORM_COLUMN}Gathered",
                instead(f"{__name__}.heterogeneous:TELayerNormColumnParallelLinearGathered"),
                until=until,
                create=True,
            )
            for module, until in [
                ("transformer.heterogeneous.linear_replacements", None),
                (_HETEROGENEOUS, "0.19"),
            ]
        ),
        *(
            Target(path, around(f"{__name__}.logic:without_op_fuser"), since=since, until=until)
            for path, since, until in [
                (f"{_SPECS}:get_mlp_module_spec", "0.13", None),
                (f"{_SPECS}:get_mlp_module_spec_for_backend", "0.13", "0.19"),
                (f"{_PROVIDER}:TESpecProvider.__init__", "0.20", None),
            ]
        ),
        # For its attention, while the attention patch is off.
        Target(
            f"{_CORE}.transformer.attention:Attention._adjust_key_value_for_inference",
            around("npu_adapter.mcore.attention.dot_product:adjust_key_value"),
            shared=True,
        ),
        Target("<inference_layer_spec>", around(f"{__name__}.logic:layer_for_inference")),
        # Each of these modules asks for TransformerEngine only on behalf of the layers above.
        Target(f"{_PROVIDER}:is_te_min_version", ANY_VERSION),
        Target(f"{_CORE}.transformer.moe.moe_layer:HAVE_TE", constant(True), since="0.16"),
        Target(f"{_CORE}.models.bert.bert_layer_specs:HAVE_TE", constant(True), until="0.19"),
        Target(f"{_CORE}.models.bert.bert_layer_specs:require", returning(True), since="0.20"),
        Target(f"{_CORE}.models.T5.t5_spec:require", returning(True), since="0.20"),
        Target(f"{_CORE}.{_HETEROGENEOUS}:require", returning(True), since="0.20"),
        Target(f"{_CORE}.{_HETEROGENEOUS}:is_te_min_version", ANY_VERSION),
        Target(f"{_CORE}.models.bert.bert_model:is_te_min_version", ANY_VERSION),
        Target(f"{_CORE}.datasets.t5_dataset:get_te_version", returning(OFFERED_VERSION)),
        # For the packing scheduler. Its other questions concern options that are off by then.
        Target(
            f"{_CORE}.transformer.transformer_config:is_te_min_version",
            ANY_VERSION,
            since="0.20",
        ),
    ],
    stand_ins=[
        StandIn(
            "transformer_engine",
            "npu_adapter.mcore.frameworks.te_stand_in:transformer_engine",
            also="named",
        ),
        StandIn(
            "transformer_engine_torch",
            "npu_adapter.mcore.frameworks.te_stand_in:transformer_engine_torch",
            also="named",
        ),
    ],
    since="0.13",
    after=["attention"],
    decline=decline_beside_transformer_engine,
    feature=["npu_adapter.mcore.te.linear:TELayerNormColumnParallelLinear.forward"],
    gives_way=True,
)
