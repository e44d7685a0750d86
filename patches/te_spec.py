"""Megatron's default layer spec, which verl and ms-swift hard-code, names TransformerEngine's
modules and cannot be built without that package. Our layers take their place in Megatron's
extension module, and in the modules that bind those names only when the package imports. Megatron
still knows that TransformerEngine is absent, so every other path that needs it stays off.

Retire it when a TransformerEngine for the NPU comes with torch_npu.
"""

import functools
import importlib
from typing import Any

from npu_adapter.host_te import why_stand_aside
from npu_adapter.patch import Patch, Target, deferred

_CORE = "megatron.core"
_EXTENSION = f"{_CORE}.extensions.transformer_engine"
_PROVIDER = f"{_EXTENSION}_spec_provider"

_COLUMN, _ROW = "TEColumnParallelLinear", "TERowParallelLinear"
_NORM_COLUMN, _ATTENTION = "TELayerNormColumnParallelLinear", "TEDotProductAttention"

_LAYERS = {
    "TELinear": "te_linear:TELinear",
    _COLUMN: f"te_linear:{_COLUMN}",
    _ROW: f"te_linear:{_ROW}",
    _NORM_COLUMN: f"te_linear:{_NORM_COLUMN}",
    _ATTENTION: f"te_attention:{_ATTENTION}",
    "TEColumnParallelGroupedLinear": "experts:ColumnParallelGroupedLinear",
    "TERowParallelGroupedLinear": "experts:RowParallelGroupedLinear",
}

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


def _load(path: str, original: Any) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


def _ours(name: str, path: str) -> Target:
    load = functools.partial(_load, f"npu_adapter.layers.{path}")
    return Target(f"{_EXTENSION}:{name}", load, since="0.13")


def _bound(module: str, name: str, since: str, until: str | None) -> Target:
    load = functools.partial(_load, f"{_PROVIDER if 'Spec' in name else _EXTENSION}:{name}")
    return Target(f"{_CORE}.{module}:{name}", load, since=since, until=until, create=True)


def _final_norm_follows_layers(original: Any) -> Any:
    @functools.wraps(original)
    def _get_block_submodules(config: Any, spec: Any, *args: Any, **kwargs: Any) -> Any:
        extension = importlib.import_module(_EXTENSION)
        block = original(config, spec, *args, **kwargs)
        attention = getattr(getattr(spec, "submodules", None), "self_attention", None)
        projection = getattr(getattr(attention, "submodules", None), "linear_proj", None)
        if projection is extension.TERowParallelLinear:
            block.layer_norm = extension.TENorm
        return block

    return _get_block_submodules


def _always(original: Any) -> Any:
    return lambda *args, **kwargs: True


PATCH = Patch(
    "te_spec",
    "Builds Megatron's TransformerEngine spec on our layers, with TransformerEngine's names.",
    [
        *(_ours(name, path) for name, path in _LAYERS.items()),
        Target(f"{_EXTENSION}:TENorm", deferred("npu_adapter.layers.te_norm:wrap"), since="0.13"),
        *(
            _bound(module, name, since, until)
            for module, names, since, until in _GUARDED
            for name in names
        ),
        Target(
            f"{_CORE}.transformer.transformer_block:_get_block_submodules",
            _final_norm_follows_layers,
            parameters=["config", "spec", ...],
            since="0.13",
        ),
        # MLA tests each operand against this class, which is None without TransformerEngine.
        Target(
            f"{_CORE}.transformer.multi_latent_attention:QuantizedTensor",
            lambda _: type("QuantizedTensor", (), {}),
            since="0.20",
        ),
        # Each of these modules asks for TransformerEngine only on behalf of the layers above.
        Target(f"{_PROVIDER}:is_te_min_version", _always, since="0.13"),
        Target(f"{_CORE}.transformer.moe.moe_layer:HAVE_TE", lambda _: True, since="0.16"),
        Target(
            f"{_CORE}.models.bert.bert_layer_specs:HAVE_TE",
            lambda _: True,
            since="0.13",
            until="0.19",
        ),
        Target(f"{_CORE}.models.bert.bert_layer_specs:require", _always, since="0.20"),
        Target(f"{_CORE}.models.T5.t5_spec:require", _always, since="0.20"),
    ],
    decline=why_stand_aside,
)
