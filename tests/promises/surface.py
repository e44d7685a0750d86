"""Describes the public interface as plain data. It also runs on released commits."""

import argparse
import contextlib
import importlib
import inspect
import re
from importlib import metadata
from unittest import mock

from tests.support.ranks import ROOT, on_npu

MODULES = ["npu_adapter", "npu_adapter.parallel", "npu_adapter.checkpoint", "npu_adapter.emulator"]


def read(only_ours=False):
    """`only_ours` leaves Megatron's own flags out."""
    sources = "".join(p.read_text(encoding="utf-8") for p in ROOT.glob("npu_adapter/**/*.py"))
    releases = (ROOT / "ci/environment-releases.txt").read_text()
    points = metadata.distribution("npu_adapter").entry_points
    return {
        **on_npu(_from_a_rank, only_ours, init=False, training=True)[0],
        "variables": sorted(set(re.findall(r'"(NPU_ADAPTER\w*)"', sources))),
        "entry_points": sorted(f"{point.group}:{point.name}" for point in points),
        "make_targets": re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE),
        "environments": re.findall(r"^\d+\.\d+", releases, re.MULTILINE),
    }


def _from_a_rank(only_ours):
    from megatron.training.arguments import parse_args

    import npu_adapter
    from npu_adapter.cli.main import main

    members = dict(_members())
    groups = _parser_of(parse_args)._action_groups
    ours = [a for group in groups if group.title == "npu_adapter" for a in group._group_actions]
    flags = ours if only_ours else [action for group in groups for action in group._group_actions]
    return {
        "names": sorted(members),
        "signatures": {n: _parameters(v) for n, v in members.items() if _has_signature(v)},
        "command_flags": dict(_command_flags("npu-adapter", _parser_of(main))),
        "megatron_flags": {flag: _flag(a) for a in flags for flag in a.option_strings},
        "config_keywords": sorted(a.dest for a in ours if _config_takes(a.dest, a.default)),
        "patches": sorted(record.name for record in npu_adapter.status()),
    }


def _members():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path, value
            for base in reversed(value.__mro__) if inspect.isclass(value) else ():
                if issubclass(base, Exception):
                    yield f"{path} is a {base.__name__}", None
                if base.__module__.startswith("npu_adapter"):
                    for member in [*vars(base), *inspect.get_annotations(base)]:
                        if not member.startswith("_"):
                            yield f"{path}.{member}", getattr(value, member, None)


def _has_signature(value):
    return inspect.isfunction(value) or (
        inspect.isclass(value) and not issubclass(value, Exception)
    )


def _parameters(function):
    """Each is [name, kind], and then its default if it has one."""
    return [
        [p.name, p.kind.name.lower(), *([] if p.default is p.empty else [_shown(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


def _shown(value):
    return value.__name__ if callable(value) else repr(value)


def _parser_of(function):
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
        ) as parse,
        contextlib.suppress(SystemExit),
    ):
        function()
    return parse.call_args.args[0]


def _command_flags(command, parser):
    positions = iter(range(len(parser._actions)))
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _command_flags(f"{command} {name}", subparser)
        else:
            for flag in action.option_strings or [f"argument {next(positions)}"]:
                yield f"{command} {flag}", _flag(action)


def _flag(action):
    return {
        "dest": action.dest,
        "nargs": action.nargs,
        "default": _shown(action.default),
        "required": action.required,
        "choices": action.choices and list(action.choices),
    }


def _config_takes(name, value):
    from megatron.core.transformer import TransformerConfig

    try:
        config = TransformerConfig(num_layers=1, num_attention_heads=1, **{name: value})
    except TypeError:
        return False
    return getattr(config, name) == value
