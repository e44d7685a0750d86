"""From a checkpoint of ``pretrain_gpt.py`` to a Hugging Face folder."""

from __future__ import annotations

import contextlib
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from megatron.core import dist_checkpointing
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from npu_adapter import log
from npu_adapter.converting import architecture, folders, model
from npu_adapter.converting.architecture import Architecture
from npu_adapter.errors import AdapterError, CheckpointError, UnsupportedError


def run(source: Path, draft: Path, target: Path, like: Path | None) -> dict[str, Any]:
    common = dist_checkpointing.load_common_state_dict(str(source))
    if common.get("args") is None:
        raise CheckpointError(f"{source} has no arguments, so pretrain_gpt.py did not save it.")
    arguments = vars(common["args"])
    wanted, stored = architecture.of_checkpoint(arguments), _tensors_in(source)
    origin = like or _tokenizer_folder(arguments)
    fields = _config_for(wanted, origin, is_asked_for=bool(like))
    # Every row stays, since added tokens may use those that were padding.
    rows, dtype = stored[model.EMBEDDING].global_shape[0], stored[model.EMBEDDING].dtype
    fields["vocab_size"] = rows
    fields["max_position_embeddings"] = max(
        arguments["max_position_embeddings"], fields.get("max_position_embeddings", 0)
    )
    # Older releases of transformers, and other readers, know only the second name.
    fields["dtype"] = fields["torch_dtype"] = str(dtype).removeprefix("torch.")
    if "num_nextn_predict_layers" in fields:
        fields["num_nextn_predict_layers"] = 0

    held, groups = _held_groups(fields), wanted.get("num_query_groups")
    gpt = model.build(model.configure(fields, groups, dtype, arguments.get("moe_layer_freq")))
    _refuse_weights_without_a_place(stored, gpt, source)
    shards = model.shards_of(
        gpt, dist_checkpointing.load_content_metadata(preloaded_state_dict=common)
    )
    gpt.load_state_dict(dist_checkpointing.load({"model": shards}, str(source))["model"])
    if arguments.get("mtp_num_layers"):
        log.warn_once("The layers of multi-token prediction are left out.")

    def unpadded(name: str, weight: Any) -> tuple[str, Any]:
        return name, model.with_groups(name, weight, groups or held, held)

    gpt.config.bridge.save_weights([gpt], str(draft), converter=unpadded)
    folders.write_config(fields, draft)
    if origin:
        folders.copy_companions(origin, draft)
    if not folders.has_tokenizer(draft):
        log.warn_once("The export has no tokenizer. Copy yours into it, or name it with --like.")
    return {"model": str(target), "model_type": fields["model_type"], "checkpoint": str(source)}


def _tensors_in(source: Path) -> dict[str, Any]:
    stored = dist_checkpointing.load_tensors_metadata(str(source))
    if model.EMBEDDING not in stored:
        raise CheckpointError(f"{source} has no {model.EMBEDDING}. Is it a GPT's checkpoint?")
    return stored


def _refuse_weights_without_a_place(stored: dict[str, Any], gpt: Any, source: Path) -> None:
    """Flags do not show all: from 0.19, MLA without a low-rank query has one more norm.

    Sizes are compared, since the two layer specs store some weights under other names.
    """
    weights = (tensor for name, tensor in stored.items() if name.startswith("decoder."))
    places = (t for t in gpt.decoder.state_dict().values() if isinstance(t, torch.Tensor))
    surplus = sum(math.prod(t.global_shape) for t in weights) - sum(t.numel() for t in places)
    if surplus > 0:
        raise UnsupportedError(
            f"the layers in {source} hold {surplus} numbers that the Hugging Face model has no "
            "place for. For MLA without --q-lora-rank, train on Megatron 0.18 or earlier."
        )


def _tokenizer_folder(arguments: dict[str, Any]) -> Path | None:
    """Where `import` has put the config too."""
    named = arguments.get("tokenizer_model")
    return Path(named) if named and Path(named).is_dir() else None


def _held_groups(fields: dict[str, Any]) -> int:
    return model.configure(fields).num_query_groups


def _config_for(wanted: Architecture, origin: Path | None, is_asked_for: bool) -> dict[str, Any]:
    """The origin's config if it describes the model, or else that of the first family that does."""
    if origin and (origin / folders.CONFIG).exists():
        # A model that is trained from scratch often has only the tokenizer of another.
        with contextlib.suppress(*[AdapterError] * (not is_asked_for)):
            fields = folders.read_config(origin)
            groups = max(wanted.get("num_query_groups", 0), _held_groups(fields))
            if misfits := _misfits(wanted, fields, groups * ("num_query_groups" in wanted)):
                raise UnsupportedError(f"{origin} holds another model: {'; '.join(misfits)}.")
            return fields
    nearest: list[tuple[int, str, list[str]]] = []
    for family in architecture.FAMILIES:
        fields = _new_config(family, wanted)
        if not fields:
            continue
        try:
            misfits = _misfits(wanted, fields)
        except Exception as error:  # transformers, the bridge and Megatron each have their checks.
            misfits = [str(error).partition(". ")[0]] * len(wanted)
        if not misfits:
            return fields
        nearest.append((len(misfits), family, [*dict.fromkeys(misfits)]))
    _, family, misfits = min(nearest, key=lambda candidate: candidate[0])
    raise UnsupportedError(
        f"none of {', '.join(architecture.FAMILIES)} computes this model, so it cannot be "
        f"exported. The nearest is {family}: {'; '.join(misfits)}."
    )


def _misfits(wanted: Architecture, fields: dict[str, Any], groups: int | None = None) -> list[str]:
    return architecture.differences(wanted, architecture.of_model(model.configure(fields, groups)))


def _new_config(family: str, wanted: Architecture) -> dict[str, Any]:
    """Empty if the family is of another kind, as to experts and latent attention."""
    blank = transformers.AutoConfig.for_model(family)
    kind = hasattr(blank, "num_experts_per_tok"), hasattr(blank, "kv_lora_rank")
    if kind[0] != bool(wanted["num_experts"]) or kind[1] > wanted["multi_latent_attention"]:
        return {}
    fields = architecture.config_fields(wanted)
    return {
        "architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]],
        "model_type": family,
        **{key: value for key, value in fields.items() if key == "head_dim" or hasattr(blank, key)},
    }
