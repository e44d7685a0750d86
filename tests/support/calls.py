"""Finds out which patches' features ran in a rank, without changing a replacement.

A patch is called if its `feature` ran. Without one, a replacement of its own must have run: the
hooks that read options do not count. If it has `operators`, one must have been launched as well.
"""

import collections
import contextlib
import dis
import functools
import inspect
import json
import os
import pkgutil
import sys
import types
import uuid
from pathlib import Path

#: Names the folder to which each rank that trained or generated adds a report.
VARIABLE = "TEST_CALLS_FOLDER"

_ROOT = Path(__file__).parents[2]
_OURS = (f"{_ROOT}/patches/", f"{_ROOT}/npu_adapter/")


class Calls:
    """A trace function, which notes the functions and the operators that are called."""

    def __init__(self):
        from torch._ops import OpOverload, OpOverloadPacket

        self.codes, self.functions, self.operators = {}, set(), set()
        self._launchers = {id(kind.__call__.__code__) for kind in (OpOverload, OpOverloadPacket)}

    def __call__(self, frame, event, argument):
        code = frame.f_code
        self.codes[id(code)] = code
        if id(code) in self._launchers:
            self.operators.add(frame.f_locals["self"].__name__.partition(".")[0])
        elif code.co_filename.startswith(_OURS):
            self.functions.add(_identity(code, frame.f_locals if code.co_freevars else {}))

    def trained_or_generated(self):
        return any(
            (c.co_name == "step" and "optim" in c.co_filename)
            or (c.co_name.startswith(("generate", "step")) and "inference/engines" in c.co_filename)
            for c in self.codes.values()
        )

    def outcomes(self):
        """For each patch: called, not called, options only, disabled, or why it was skipped."""
        from npu_adapter.patching.activation import activate

        registry, outcomes = activate(), {}
        reached = self._patches_reached(registry)
        for record in registry.status():
            patch = registry._entries[record.name].patch
            if patch.framework and record.state != "applied":
                continue
            is_for_megatron = any(t.module.startswith("megatron.") for t in patch.all_targets)
            if record.state == "skipped":
                outcomes[patch.name] = f"skipped: {record.reason}"
            elif record.state == "disabled":
                outcomes[patch.name] = "disabled"
            elif self._feature_ran(patch, patch.name in reached):
                outcomes[patch.name] = "called"
            elif not (patch.targets or patch.translates or patch.feature or patch.operators):
                outcomes[patch.name] = "options only"
            elif is_for_megatron or record.state != "pending":
                outcomes[patch.name] = "not called"
        return outcomes

    def _feature_ran(self, patch, is_reached):
        # torch's own operators are called from C++, which is not traced.
        launched = [name for name in patch.operators if name.startswith("npu_")]
        if launched and self.operators.isdisjoint(launched):
            return False
        if not patch.feature:
            return is_reached
        loaded = [path for path in patch.feature if path.partition(":")[0] in sys.modules]
        features = [inspect.unwrap(pkgutil.resolve_name(path)) for path in loaded]
        theirs = (f.__code__ for f in features if not _our_functions(f) and hasattr(f, "__code__"))
        if any(id(code) in self.codes for code in theirs):
            return True
        return any(self.functions & _our_functions(feature) for feature in features)

    def _patches_reached(self, registry):
        """Those of which a replacement, or translated code, ran."""
        from npu_adapter.patching.patch import Hook
        from npu_adapter.translation.rewrite import RUNTIME

        owners = collections.defaultdict(set)
        for slot in registry._attributes._slots.values():
            patches = {target: name for name, target in slot.layers if not isinstance(target, Hook)}
            for (target, _), (_, replacement) in slot._built.items():
                for function in _our_functions(replacement) if target in patches else ():
                    owners[function].add(patches[target])
        # What two patches have in common, such as returning(True), speaks for neither.
        reached = {n for f in self.functions if len(owners[f]) == 1 for n in owners[f]}
        if any(RUNTIME in c.co_names and c.co_name != "<module>" for c in self.codes.values()):
            reached |= {name for name, entry in registry._entries.items() if entry.patch.translates}
        return reached


def _identity(code, closure):
    """Wrappers share their code, so a function is told by what it closes over too."""
    return id(code), *(id(closure.get(name)) for name in _fixed_names(code))


@functools.cache
def _fixed_names(code):
    assigned = {i.argval for i in dis.get_instructions(code) if i.opname == "STORE_DEREF"}
    return [name for name in code.co_freevars if name not in assigned]


def _our_functions(value):
    """The identities of the adapter's functions that make up a replacement."""
    if isinstance(value, types.FunctionType):
        code = value.__code__
        if not code.co_filename.startswith(_OURS):
            return set()
        contents = (cell.cell_contents for cell in value.__closure__ or ())
        return {_identity(code, dict(zip(code.co_freevars, contents, strict=True)))}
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
    return {function for part in parts for function in _our_functions(part)}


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
    """Call a rank's function. If asked to, and if it ran a model, report on each patch."""
    if VARIABLE not in os.environ:
        return function(*args)
    with traced() as calls:
        result = function(*args)
    if calls.trained_or_generated():
        Path(os.environ[VARIABLE], f"{uuid.uuid4()}.json").write_text(json.dumps(calls.outcomes()))
    return result
