"""Muon cuts the projection of a gated attention as if it had no gate."""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, bind, swapped

PATCH = Patch(
    "muon_output_gate",
    "Lets Muon treat an attention's output gate as a matrix of its own.",
    [
        Target(
            "megatron.core.optimizer.muon:get_megatron_muon_optimizer(config, model_chunks, ...)",
            around(f"{__name__}:build_with_the_gate"),
            since="0.16",
            until="0.17",
            shared=True,
        ),
        Target(
            "megatron.core.optimizer.emerging_optimizers:_get_qkv_split_shapes(model_cfg)",
            around(f"{__name__}:qkv_widths"),
            since="0.18",
            until="0.18",
        ),
    ],
    after=["step_audit"],
    fix=Fix(["#4728"], "Muon cuts a gated attention's projection in the wrong places."),
)


def qkv_widths(original: Original, model_cfg: Any) -> list[int]:
    return _with_the_gate(original(model_cfg), model_cfg)


def build_with_the_gate(original: Original, *args: Any, **kwargs: Any) -> Any:
    from megatron.core.optimizer import muon as module

    muon, chunks = module.TensorParallelMuon, bind(original, args, kwargs).arguments["model_chunks"]

    def build(*groups: Any, qkv_split_shapes: list[int], **settings: Any) -> Any:
        widths = _with_the_gate(qkv_split_shapes, chunks[-1].config)
        return muon(*groups, qkv_split_shapes=widths, **settings)

    with swapped(module, TensorParallelMuon=build):
        return original(*args, **kwargs)


def _with_the_gate(widths: list[int], model_cfg: Any) -> list[int]:
    """An output gate, as wide as the queries, lies between them and the key."""
    return widths[:1] + widths if model_cfg.attention_output_gate else widths
