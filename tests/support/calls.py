"""Finds out which patches a rank called, from the registry and without changing a replacement."""

import contextlib
import functools
import json
import os
import sys
import types
import uuid
from pathlib import Path

#: Names the folder to which each rank that trained adds a report.
VARIABLE = "TEST_CALLS_FOLDER"

_ROOT = Path(__file__).parents[2]
_OURS = (f"{_ROOT}/patches/", f"{_ROOT}/npu_adapter/")


class Calls:
    """Several replacements can share their code, so a call is told by its closure too."""

    def __init__(self):
        self.codes, self.closures = {}, set()

    def __call__(self, frame, event, argument):
        code = frame.f_code
        self.codes[id(code)] = code
        if code.co_freevars and code.co_filename.startswith(_OURS):
            names = frame.f_locals
            self.closures.add((id(code), *(id(names.get(name)) for name in code.co_freevars)))

    def reached(self, function):
        if not function.__closure__:
            return id(function.__code__) in self.codes
        contents = (id(cell.cell_contents) for cell in function.__closure__)
        return (id(function.__code__), *contents) in self.closures

    def trained(self):
        return any(c.co_name == "step" and "optim" in c.co_filename for c in self.codes.values())

    def patches(self):
        """Name the patches of which a replacement, or translated code, ran."""
        from npu_adapter.patching.activation import activate
        from npu_adapter.translation.rewrite import RUNTIME

        registry, called = activate(), set()
        for slot in registry._attributes._slots.values():
            built = {target: new for (target, _), (_, new) in slot._built.items()}
            for patch, target in slot.layers:
                if any(map(self.reached, _our_functions(built[target]))):
                    called.add(patch)
        if any(RUNTIME in c.co_names and c.co_name != "<module>" for c in self.codes.values()):
            called |= {name for name, entry in registry._entries.items() if entry.patch.translates}
        return called


def _our_functions(value):
    if isinstance(value, types.FunctionType):
        return [value] if value.__code__.co_filename.startswith(_OURS) else []
    if isinstance(value, type):
        members = [member for base in value.__mro__ for member in vars(base).values()]
        parts = [member for member in members if not isinstance(member, type)]
    elif isinstance(value, types.SimpleNamespace):
        parts = vars(value).values()
    elif isinstance(value, functools.partial):
        parts = [value.func]
    elif isinstance(value, staticmethod | classmethod):
        parts = [value.__func__]
    else:
        parts = [type(value)] if type(value).__module__.startswith("npu_adapter.") else []
    return [function for part in parts for function in _our_functions(part)]


@contextlib.contextmanager
def traced():
    import torch

    calls, before = Calls(), sys.gettrace()
    sys.settrace(calls)
    try:
        # Otherwise backward runs in a thread of the device's, which cannot be traced.
        with torch.autograd.set_multithreading_enabled(False):
            yield calls
    finally:
        sys.settrace(before)


def reporting(function, *args):
    """Call a rank's function. If asked to, and if it trained, leave a report on each patch."""
    if VARIABLE not in os.environ:
        return function(*args)
    with traced() as calls:
        result = function(*args)
    if calls.trained():
        report = json.dumps(_outcomes(calls.patches()))
        Path(os.environ[VARIABLE], f"{uuid.uuid4()}.json").write_text(report)
    return result


def _outcomes(called):
    from npu_adapter.patching.activation import activate

    registry, outcomes = activate(), {}
    for record in registry.status():
        targets = registry._entries[record.name].patch.targets
        is_for_megatron = any(target.module.startswith("megatron.") for target in targets)
        if record.name in called:
            outcomes[record.name] = "called"
        elif record.state == "skipped":
            outcomes[record.name] = f"skipped: {record.reason}"
        elif is_for_megatron or record.state != "pending":
            outcomes[record.name] = "not called"
    return outcomes
