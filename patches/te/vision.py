"""Without TransformerEngine, CLIP's encoder picks a norm that it cannot build, under either spec.
LLaVA and MIMO ask for that package before they split a sequence over ranks, although they need only
its attention and its cutter of packed batches, which we supply. Up to 0.17 the local spec also
makes the encoder causal.

Retire it when these models take their layers from the spec's backend.
"""

from collections.abc import Callable
from typing import Any

from npu_adapter.mcore.te.installed import ANY_VERSION, decline_beside_transformer_engine
from npu_adapter.patching import Original, Patch, Target, around, bind, constant, deferred, instead

_LLAVA = "megatron.core.models.multimodal.llava_model"
_MIMO = "megatron.core.models.mimo.partition.utils"

_tex = deferred("npu_adapter.mcore.attention.partition:tex_stand_in")

PATCH = Patch(
    "vision",
    "Builds CLIP, LLaVA and MIMO models without TransformerEngine.",
    [
        Target(
            "megatron.core.models.vision.clip_vit_model:CLIPViTModel.__init__"
            "(self, transformer_config, transformer_layer_spec, ln_pre_impl, ln_post_impl, ...)",
            around(f"{__name__}:init_clip"),
        ),
        Target(
            "megatron.core.models.vision.vit_layer_specs:get_vit_layer_with_local_spec()",
            around(f"{__name__}:local_spec"),
            until="0.17",
        ),
        Target(
            f"{_LLAVA}:TEDotProductAttention",
            instead("megatron.core.extensions.transformer_engine:TEDotProductAttention"),
            create=True,
        ),
        Target(f"{_LLAVA}:HAVE_TE", constant(True)),
        Target(f"{_LLAVA}:HAVE_TEX", constant(True), create=True),
        Target(f"{_LLAVA}:tex", _tex, create=True),
        Target(f"{_LLAVA}:is_te_min_version", ANY_VERSION, create=True),
        Target(f"{_MIMO}:_HAVE_TEX", constant(True), since="0.17", until="0.20"),
        Target(f"{_MIMO}:tex", _tex, since="0.17", until="0.20", create=True),
        Target(f"{_MIMO}:is_te_min_version", ANY_VERSION, since="0.17", until="0.20"),
    ],
    since="0.13",
    decline=decline_beside_transformer_engine,
    feature=[f"{__name__}:init_clip"],
    needs=["te_spec"],
)


def init_clip(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """``TENorm`` under either spec, as on a GPU host, so that checkpoints have the same keys."""
    import torch
    from megatron.core.extensions import transformer_engine as extension

    call = bind(original, args, kwargs)
    for name in ("ln_pre_impl", "ln_post_impl"):
        if call.arguments[name] is torch.nn.LayerNorm:
            call.arguments[name] = extension.TENorm
    original(*call.args, **call.kwargs)


def local_spec(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Each patch of an image sees all others, as under the TransformerEngine spec."""
    from megatron.core.transformer.enums import AttnMaskType

    spec = original(*args, **kwargs)
    spec.submodules.self_attention.params["attn_mask_type"] = AttnMaskType.no_mask
    return spec
