"""Megatron's default layer spec, which verl and ms-swift hard-code, names TransformerEngine's
modules and cannot be built without that package. Our layers take their place in Megatron's
extension module, and in the modules that bind those names only when the package imports. Megatron
still knows that TransformerEngine is absent, so every other path that needs it stays off.

Retire it when a TransformerEngine for the NPU comes with torch_npu.
"""

from npu_adapter.mcore.options.host_te import decline_beside_transformer_engine
from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around, constant, deferred, instead, returning

_CORE = "megatron.core"
_EXTENSION = f"{_CORE}.extensions.transformer_engine"
_PROVIDER = f"{_EXTENSION}_spec_provider"

_COLUMN, _ROW = "TEColumnParallelLinear", "TERowParallelLinear"
_NORM_COLUMN, _ATTENTION = "TELayerNormColumnParallelLinear", "TEDotProductAttention"

_LAYERS = [
    "npu_adapter.mcore.layers.te_linear:TELinear",
    "npu_adapter.mcore.layers.te_linear:TEColumnParallelLinear",
    "npu_adapter.mcore.layers.te_linear:TERowParallelLinear",
    "npu_adapter.mcore.layers.te_linear:TELayerNormColumnParallelLinear",
    "npu_adapter.mcore.attention.te_attention:TEDotProductAttention",
    "npu_adapter.mcore.layers.experts:TEGroupedLinear",
    "npu_adapter.mcore.layers.experts:TEColumnParallelGroupedLinear",
    "npu_adapter.mcore.layers.experts:TERowParallelGroupedLinear",
]

# Module, the names that it leaves unbound, and the first and last release in which it does.
_GUARDED = [
    ("models.gpt.gpt_layer_specs", ["TESpecProvider", "TENorm"], "0.13", "0.19"),
    ("models.gpt.moe_module_specs", ["TESpecProvider"], "0.13", "0.15"),
    ("models.gpt.experimental_attention_variant_module_specs", ["TESpecProvider"], "0.16", "0.19"),
    ("models.bert.bert_layer_specs", [_NORM_COLUMN, _ROW, _ATTENTION], "0.13", "0.19"),
    ("models.T5.t5_spec", [_NORM_COLUMN, _COLUMN, _ROW, _ATTENTION, "TENorm"], "0.13", "0.19"),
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
        *(
            Target(f"{_EXTENSION}:{path.partition(':')[2]}", instead(path), since="0.13")
            for path in _LAYERS
        ),
        Target(
            f"{_EXTENSION}:TENorm",
            deferred("npu_adapter.mcore.layers.norm_classes:te_norm_class"),
            since="0.13",
        ),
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
            f"{_CORE}.transformer.transformer_block:_get_block_submodules",
            around("npu_adapter.mcore.layers.te_spec:final_norm_follows_layers"),
            parameters=["config", "spec", ...],
            since="0.13",
        ),
        Target(
            f"{_CORE}.transformer.multi_latent_attention:QuantizedTensor",
            instead("npu_adapter.mcore.layers.te_spec:QuantizedTensor"),
            since="0.20",
        ),
        # Each of these modules asks for TransformerEngine only on behalf of the layers above.
        Target(f"{_PROVIDER}:is_te_min_version", returning(True), since="0.13"),
        Target(f"{_CORE}.transformer.moe.moe_layer:HAVE_TE", constant(True), since="0.16"),
        Target(
            f"{_CORE}.models.bert.bert_layer_specs:HAVE_TE",
            constant(True),
            since="0.13",
            until="0.19",
        ),
        Target(f"{_CORE}.models.bert.bert_layer_specs:require", returning(True), since="0.20"),
        Target(f"{_CORE}.models.T5.t5_spec:require", returning(True), since="0.20"),
    ],
    decline=decline_beside_transformer_engine,
    feature=["npu_adapter.mcore.layers.te_linear:TELayerNormColumnParallelLinear.forward"],
)
