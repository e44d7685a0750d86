"""Finds what a conversion reads, and keeps it from overwriting anything."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from npu_adapter.errors import AdapterError, CheckpointError

CONFIG, TRACKER = "config.json", "latest_checkpointed_iteration.txt"
#: The files that travel with a model, besides its config and its weights.
_COMPANIONS = [
    *("tokenizer*", "vocab.*", "merges.txt", "*.tiktoken", "*_tokens*.json", "chat_template.*"),
    *("generation_config.json", "LICENSE*", "NOTICE*"),
]


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except OSError as error:
        raise AdapterError(
            f"cannot read {folder / CONFIG}: {error.strerror}. Give the folder of a Hugging Face "
            "model, such as 'hf download NAME --local-dir FOLDER' makes."
        ) from None
    except ValueError as error:
        raise AdapterError(f"{folder / CONFIG} is not valid JSON: {error}.") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise AdapterError(f"{folder / CONFIG} has no model_type. Is it a model's config?")
    return config


def write_config(config: dict[str, Any], folder: Path) -> None:
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def check_model(folder: Path) -> None:
    read_config(folder)
    if not any((folder / f"model.safetensors{end}").exists() for end in ("", ".index.json")):
        raise AdapterError(
            f"{folder} has no model.safetensors. Download the weights, or save them in that "
            "format with transformers' save_pretrained."
        )


def copy_companions(source: Path, target: Path) -> None:
    for path in {path for pattern in _COMPANIONS for path in source.glob(pattern)}:
        if path.is_file():
            shutil.copyfile(path, target / path.name)


def has_tokenizer(folder: Path) -> bool:
    return any(folder.glob("tokenizer*"))


def iteration_in(folder: Path) -> Path:
    """The newest checkpoint in a folder of ``--save``, or the folder itself if it is one."""
    if (folder / TRACKER).is_file():
        newest = (folder / TRACKER).read_text(encoding="utf-8-sig", errors="replace").strip()
        if not (newest == "release" or newest.isdecimal()):
            raise CheckpointError(f"{folder / TRACKER} holds no iteration. Name an iter_* folder.")
        folder /= newest if newest == "release" else f"iter_{int(newest):07}"
    if any(folder.glob("mp_rank_*")):
        raise CheckpointError(
            f"{folder} has Megatron's older torch format. Load it in pretrain_gpt.py with "
            "--ckpt-format torch --ckpt-convert-format torch_dist --ckpt-convert-save FOLDER."
        )
    if not (folder / "metadata.json").is_file():
        raise CheckpointError(
            f"{folder} holds no checkpoint in the torch_dist format. Give the folder of "
            "pretrain_gpt.py's --save, or one of its iter_* folders."
        )
    return folder


@contextlib.contextmanager
def drafted(target: Path) -> Iterator[Path]:
    """Yield a folder whose files move to `target` on success. After a failure nothing is left."""
    is_new = not os.path.lexists(target)
    try:
        if not is_new and (not target.is_dir() or any(target.iterdir())):
            raise AdapterError(f"{target} exists, and is not an empty folder. Name a new one.")
        target.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=target))
    except OSError as error:
        raise AdapterError(f"cannot write to {target}: {error.strerror}.") from None
    try:
        yield draft
        if [*target.iterdir()] != [draft]:
            raise AdapterError(f"something else has written to {target}. Name another folder.")
        # Loaders look for these first, so they come last.
        for path in sorted(draft.iterdir(), key=lambda path: path.name in (CONFIG, TRACKER)):
            path.rename(target / path.name)
    finally:
        shutil.rmtree(draft)
        if is_new and not any(target.iterdir()):
            target.rmdir()
