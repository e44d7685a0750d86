"""MindSpeed-LLM prepares data and converts weights inside the job. Here commands do it beforehand.

A plan needs neither, and says so with ``is_planned`` on the arguments.
"""

from __future__ import annotations

import os
import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

from npu_adapter.errors import UnsupportedError
from npu_adapter.mcore.options.mindspeed_flags import given

Fields = dict[str, Any]

# By suffix, the formats that the datasets package turns into JSON lines.
_FORMATS = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".csv": "csv",
    ".txt": "text",
    ".json": "json",
}
_TO_JSON_LINES = (
    "import sys, datasets; kind, out, *files = sys.argv[1:]; "
    'datasets.load_dataset(kind, data_files=files, split="train").to_json(out)'
)


def data(args: Namespace, handler: str) -> Fields:
    if handler != "GeneralPretrainHandler":
        raise ValueError(f"{handler} is not carried over; fine-tune with ms-swift's megatron sft")
    # MindSpeed-LLM's loader builds no mask either. It would grow with the square of the length.
    fields = {} if args.reset_attention_mask else {"create_attention_mask_in_dataloader": False}
    paths = [path for path in args.data_path or () if not path.replace(".", "", 1).isdecimal()]
    raw = [path for path in paths if not os.path.exists(f"{path}.idx")]
    if not raw:
        return fields
    if getattr(args, "is_planned", False):
        return {**fields, "data_path": None, "mock_data": True}
    key = given(args, "--json-keys", ["text"])[0]
    prefixes = {path: _output_prefix(args, path, len(raw)) for path in raw}
    commands = [line for path in raw for line in _preprocess(args, path, prefixes[path], key)]
    ready = [f"{prefixes[p]}_{key}_document" if p in raw else p for p in args.data_path]
    raise ValueError(
        _steps("prepare the data first, in Megatron-LM's folder", commands)
        + f"and then give --data-path {shlex.join(ready)}"
    )


def _output_prefix(args: Namespace, path: str, count: int) -> str:
    own = Path(path, Path(path).name) if os.path.isdir(path) else Path(os.path.splitext(path)[0])
    chosen = given(args, "--output-prefix")
    return str(own) if not chosen else chosen if count == 1 else f"{chosen}_{own.name}"


def _preprocess(args: Namespace, path: str, prefix: str, key: str) -> list[list[str]]:
    """Megatron's tool reads one file of JSON lines."""
    commands = []
    files = sorted(Path(path).iterdir()) if os.path.isdir(path) else [Path(path)]
    formats = {**_FORMATS, **({".jsonl": "json"} if os.path.isdir(path) else {})}
    if files := [file for file in files if file.suffix in formats]:
        alike = [str(file) for file in files if file.suffix == files[0].suffix]
        path = f"{prefix}.lines.jsonl"
        commands.append(["python", "-c", _TO_JSON_LINES, formats[files[0].suffix], path, *alike])
    tool = ["npu-adapter", "run", "tools/preprocess_data.py", "--input", path]
    tool += ["--output-prefix", prefix, "--json-keys", key]
    tool += ["--tokenizer-type", str(args.tokenizer_type)]
    tool += ["--tokenizer-model", args.tokenizer_model or "TOKENIZER"]
    # MindSpeed-LLM keeps them, and so does Megatron by default from 0.17.
    if not hasattr(args, "tokenizer_hf_no_include_special_tokens"):
        special = hasattr(args, "tokenizer_hf_include_special_tokens")
        tool += ["--tokenizer-hf-include-special-tokens"] * special
    tool += ["--append-eod"] * given(args, "--append-eod", False)
    return [*commands, [*tool, "--workers", str(given(args, "--workers", 1))]]


def imported_weights(args: Namespace, is_given: bool) -> Fields:
    if getattr(args, "is_planned", False):
        return {}
    raise ValueError(f"{_import_advice(args.load or 'HF_FOLDER')}, and remove this flag")


def check_load(args: Namespace) -> None:
    """MindSpeed-LLM converts such a folder unasked. Megatron would start from random weights."""
    folder = Path(args.load) if getattr(args, "load", None) else None
    is_megatrons = folder and (folder / "latest_checkpointed_iteration.txt").exists()
    if folder and not is_megatrons and any(folder.glob("*.safetensors")):
        raise UnsupportedError(
            f"Megatron cannot --load Hugging Face weights; {_import_advice(args.load)}."
        )


def _import_advice(folder: str) -> str:
    out = f"{folder.rstrip('/')}-megatron"
    return (
        _steps("convert the weights first", [["npu-adapter", "import", folder, out]])
        + f"and then give the flags that it prints, in place of --load {shlex.quote(folder)}"
    )


def exported_weights(args: Namespace, is_given: bool) -> Fields:
    if getattr(args, "is_planned", False):
        return {}
    saved = args.save or "CHECKPOINT"
    out = given(args, "--hf-save-dir") or f"{saved.rstrip('/')}-hf"
    model = given(args, "--hf-cfg-dir") or args.load or "HF_FOLDER"
    command = ["npu-adapter", "export", saved, out, "--like", model]
    raise ValueError(
        _steps("convert the checkpoint after the job", [command])
        + "and for that save with --ckpt-format torch_dist, and remove this flag"
    )


def _steps(title: str, commands: list[list[str]]) -> str:
    return f"{title}:" + "".join(f"\n      {shlex.join(words)}" for words in commands) + "\n    "
