"""Applies the declared options where Megatron parses and checks its own."""

from __future__ import annotations

import contextlib
import pkgutil
from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any

from npu_adapter.mcore.options.config_flags import flag_names
from npu_adapter.mcore.options.declarations import (
    Accepts,
    Adjust,
    CheckArguments,
    CheckConfig,
    Checker,
)
from npu_adapter.mcore.options.declared import all_flags, declared
from npu_adapter.mcore.options.mindspeed_flags import MindSpeedFlags
from npu_adapter.mcore.options.refusals import refuse_unsupported
from npu_adapter.mcore.options.speed_only import replace_speed_only
from npu_adapter.patching.in_call import Original, bind, swapped
from npu_adapter.python_compat import actions_of


def parse_args(original: Original, extra_args_provider: Any = None, *args: Any, **kw: Any) -> Any:
    mindspeed = MindSpeedFlags()

    def with_our_flags(parser: ArgumentParser) -> ArgumentParser:
        parser = extra_args_provider(parser) if extra_args_provider else parser
        group = parser.add_argument_group(title="npu_adapter")
        for flag in all_flags():
            # Megatron's or the script's own definition of the same option stays.
            if flag.option not in actions_of(parser):
                group.add_argument(flag.option, **flag.settings)
        mindspeed.add_to(parser)
        return parser

    parsed = original(with_our_flags, *args, **kw)
    mindspeed.translate(parsed)
    return parsed


def validate_args(original: Original, args: Any, *more: Any, **kwargs: Any) -> Any:
    _classify(args)
    _check_arguments(args, first=True)
    with _hidden_from("arguments", args):
        result = original(args, *more, **kwargs)
    _classify(args)  # Megatron's checks turn some options on for others.
    _check_arguments(args, first=False)
    return result


def config_from_args(original: Original, args: Any, *more: Any, **kwargs: Any) -> Any:
    config = original(args, *more, **kwargs)
    for name in flag_names():
        if hasattr(args, name):
            setattr(config, name, getattr(args, name))
    _check_finished(config)
    return config


def validate_config(original: Original, self: Any) -> None:
    _classify(self)
    with _hidden_from("config", self):
        original(self)
    replace_speed_only(self)
    _check_config(self)


def validate_optimizer_config(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    _classify(self)
    with _hidden_from("optimizer", self):
        return original(self, *args, **kwargs)


def build_block(original: Original, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    _check_finished(config)
    original(self, config, *args, **kwargs)


def use_configs(original: Original, *args: Any, **kwargs: Any) -> Any:
    given = bind(original, args, kwargs).arguments
    _classify(given["ddp_config"] if "ddp_config" in given else given["config"])
    return original(*args, **kwargs)


def build_module(original: Original, self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    replace_speed_only(config)
    original(self, config, *args, **kwargs)


def validate_ddp_config(original: Original, self: Any) -> None:
    _classify(self)
    original(self)


def _classify(settings: Any) -> None:
    for adjustment in declared(Adjust):
        pkgutil.resolve_name(adjustment.path)(settings)
    replace_speed_only(settings)
    refuse_unsupported(settings)


def _check_arguments(args: Any, first: bool) -> None:
    for check in declared(CheckArguments):
        if check.first == first:
            pkgutil.resolve_name(check.path)(args)


def _check_config(config: Any) -> None:
    for check in declared(CheckConfig):
        pkgutil.resolve_name(check.path)(config)


def _check_finished(config: Any) -> None:
    _classify(config)
    _check_config(config)


@contextlib.contextmanager
def _hidden_from(checker: Checker, settings: Any) -> Iterator[None]:
    hidden = [a for a in declared(Accepts) if a.checker == checker and hasattr(settings, a.field)]
    with swapped(settings, **{accepted.field: accepted.shown for accepted in hidden}):
        yield
    for accepted in hidden:
        if accepted.stays_off_with and getattr(settings, accepted.stays_off_with, False):
            setattr(settings, accepted.field, accepted.shown)
