"""Adds a patch's flags to Megatron's parser, and carries their values into the live config."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from npu_adapter.patch import Target

if TYPE_CHECKING:
    from argparse import ArgumentParser


class Flag:
    """One option, given as to `ArgumentParser.add_argument`."""

    def __init__(self, option: str, **settings: Any) -> None:
        self.option, self.settings = option, settings
        self.name: str = settings.get("dest") or option.lstrip("-").replace("-", "_")


def parser_target(*flags: Flag) -> Target:
    """The target that makes `parse_args` accept the flags."""

    def add_flags(parser: ArgumentParser) -> ArgumentParser:
        group = parser.add_argument_group(title="npu_adapter")
        for flag in flags:
            # Megatron's or the script's own definition of the same option stays.
            if flag.option not in parser._option_string_actions:
                group.add_argument(flag.option, **flag.settings)
        return parser

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def parse_args(extra_args_provider: Any = None, *args: Any, **kwargs: Any) -> Any:
            def provider(parser: ArgumentParser) -> ArgumentParser:
                return add_flags(extra_args_provider(parser) if extra_args_provider else parser)

            return original(provider, *args, **kwargs)

        return parse_args

    return Target(
        "megatron.training.arguments:parse_args",
        wrap,
        parameters=["extra_args_provider", ...],
        shared=True,
    )


def flag_targets(*flags: Flag, then: Callable[[Any], None] | None = None) -> list[Target]:
    """The targets that parse the flags and set each on the config, under argparse's name for it.

    The values arrive after the config's `__post_init__`; `then(config)` is called once they are
    there. A config that is built by hand lacks them, so read them with `getattr` and a default.
    """

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def config_from_args(args: Any, *more: Any, **kwargs: Any) -> Any:
            config = original(args, *more, **kwargs)
            for flag in flags:
                if hasattr(args, flag.name):
                    setattr(config, flag.name, getattr(args, flag.name))
            if then:
                then(config)
            return config

        return config_from_args

    builder = "core_transformer_config_from_args"
    common: dict[str, Any] = {"parameters": ["args", ...], "shared": True}
    return [
        parser_target(*flags),
        Target(f"megatron.training.arguments:{builder}", wrap, until="0.17", **common),
        Target(f"megatron.training.argument_utils:{builder}", wrap, since="0.18", **common),
    ]
