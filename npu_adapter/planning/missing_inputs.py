"""Lets a Megatron job be planned before its data is prepared or its tokenizer is there."""

from __future__ import annotations

import functools
import os
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any

from npu_adapter.errors import AdapterError
from npu_adapter.patching.activation import activate
from npu_adapter.patching.in_call import Original
from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import around


def install(tell: Callable[[str], None]) -> None:
    wrap = around(f"{__name__}:_parse", functools.cache(tell))  # A script parses several times.
    targets = [Target("megatron.training.arguments:parse_args", wrap, shared=True)]
    activate().register(Patch("plan_inputs", "Stands in for files that a plan lacks.", targets))


def _parse(
    original: Original,
    tell: Callable[[str], None],
    extra_args_provider: Any = None,
    *more: Any,
    **kwargs: Any,
) -> Any:
    def marked(parser: ArgumentParser) -> ArgumentParser:
        parser.set_defaults(is_planned=True)  # MindSpeed-LLM's flags for preparation read it.
        return extra_args_provider(parser) if extra_args_provider else parser

    args = original(marked, *more, **kwargs)
    path = args.tokenizer_model
    # Any other name may be that of a model on a hub.
    if path and path.startswith(("/", ".", "your_")) and not os.path.exists(path):
        size = getattr(args, "padded_vocab_size", None)
        if not size:
            raise AdapterError(
                f"there is no tokenizer at {path}. Give its path, or --padded-vocab-size."
            )
        tell(f"there is no tokenizer at {path}, so --padded-vocab-size is planned on mock data")
        args.tokenizer_type, args.vocab_size = "NullTokenizer", size - 1
        args.tokenizer_model, args.data_path, args.mock_data = None, None, True
    return args
