"""From a Hugging Face folder to a checkpoint that ``pretrain_gpt.py`` starts from."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch
from mcore_bridge.utils import SafetensorLazyLoader
from mcore_bridge.utils.safetensors import LazyTensor
from megatron.core import dist_checkpointing

from npu_adapter import log
from npu_adapter.converting import architecture, folders, model
from npu_adapter.errors import CheckpointError, UnsupportedError

#: Beside the checkpoint: the config and the tokenizer, which training and an export need.
_ORIGIN = "hugging_face"


def run(source: Path, draft: Path, target: Path, tp: int) -> dict[str, Any]:
    fields = folders.read_config(source)
    config = model.configure(fields)
    layers = architecture.of_model(config).get("moe_layer_freq", 1)
    held, groups = config.num_query_groups, _groups_for(config, tp)
    with SafetensorLazyLoader(source) as loader:
        dtype = _dtype_of(loader.get_state_dict(), config)
    config = model.configure(fields, groups, dtype, layers)
    found, gpt = architecture.of_model(config), model.build(config)
    _load(gpt, source, held)

    (draft / _ORIGIN).mkdir()
    folders.write_config(fields, draft / _ORIGIN)
    folders.copy_companions(source, draft / _ORIGIN)
    others = {
        "padded_vocab_size": -(-config.padded_vocab_size // tp) * tp,
        "max_position_embeddings": config.max_position_embeddings,
        "hidden_dropout": 0,
        "attention_dropout": config.attention_dropout,
        "pretrained_checkpoint": str(target),
    }
    tokenizer = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": str(target / _ORIGIN)}
    implied = {"group_query_attention": True, architecture.FACTOR_APPLIED: True}
    _save(gpt, draft, {**found, **others, **tokenizer, **implied})
    flags = architecture.flags_of(found)
    for name, value in (others | (tokenizer if folders.has_tokenizer(source) else {})).items():
        flags += [f"--{name.replace('_', '-')}", str(value)]
    (draft / "flags.txt").write_text("".join(f"{flag}\n" for flag in flags), encoding="utf-8")
    return {"checkpoint": str(target), "flags": flags}


def _groups_for(config: Any, tp: int) -> int | None:
    """How many key-value heads `tp` ranks need, if the model's own do not do."""
    held, heads = config.num_query_groups, config.num_attention_heads
    if heads % tp == 0 and (held % tp == 0 or tp % held == 0):
        return None
    if config.multi_latent_attention:
        raise UnsupportedError(f"--tp {tp} does not divide the model's {heads} heads.")
    groups = -(-held // tp) * tp
    log.warn_once(
        f"For --tp {tp}, zeros make {groups} key-value heads of the model's {held}. They change no "
        "result, and an export removes them."
    )
    return groups


def _dtype_of(weights: dict[str, Any], config: Any) -> torch.dtype:
    """The file's, which config.json does not always tell. This also checks a tied head."""
    embedding, head = config.bridge.hf_embed_key, config.bridge.hf_lm_head_key
    if embedding not in weights:
        raise CheckpointError(f"the weights have no {embedding}. Is this a causal language model?")
    table = weights[embedding].load()
    is_tied = not config.untie_embeddings_and_output_weights
    if is_tied and head in weights and not torch.equal(weights[head].load(), table):
        raise CheckpointError(
            f"{head} differs from {embedding}. Set tie_word_embeddings to false in config.json."
        )
    return table.dtype


def _load(gpt: Any, source: Path, held: int) -> None:
    config, unread = gpt.config, set()

    def noted(name: str, lazy: Any) -> tuple[str, Any]:
        def read() -> torch.Tensor:
            unread.discard(name)
            return model.with_groups(name, lazy.load(), held, config.num_query_groups)

        unread.add(name)
        return name, LazyTensor(loader=read)

    try:
        config.bridge.load_weights([gpt], str(source), converter=noted)
    except KeyError as error:
        raise CheckpointError(
            f"{source} lacks a weight that its config.json calls for: {error}."
        ) from None
    unread = {name for name in unread if not name.endswith(("inv_freq", "lm_head.weight"))}
    predicting = range(getattr(config.hf_config, "num_nextn_predict_layers", 0))
    starts = tuple(f"model.layers.{config.num_layers + index}." for index in predicting)
    if lost := sorted(name for name in unread if not name.startswith(starts)):
        raise CheckpointError(
            f"config.json has no place for {len(lost)} of the weights, such as {lost[0]}. Check "
            "that it belongs to them."
        )
    if unread:
        log.warn_once("The layers of multi-token prediction are left out.")


def _save(gpt: Any, folder: Path, arguments: dict[str, Any]) -> None:
    """As Megatron's own converters do: a release has no iteration, optimizer or random state."""
    state = {"args": argparse.Namespace(**arguments), "checkpoint_version": 3.0, "iteration": 0}
    (folder / "release").mkdir()
    dist_checkpointing.save({**state, "model": model.shards_of(gpt)}, str(folder / "release"))
    (folder / folders.TRACKER).write_text("release")
