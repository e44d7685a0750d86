"""Every fused-operator call of the product fits the wheel's schema, shapes and autograd.

The calls are found in the source. Their arguments are recorded while each kernel's own test
runs on the emulator, and are then replayed on fake tensors.
"""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from tests.contract import sources
from tests.support.ranks import ROOT, clean_env

CALLS = sources.operator_calls()
# The probes of npu-adapter check pass what the emulator refuses, so they are only bound to schemas.
REPLAYED = [call for call in CALLS if not call.module.startswith("npu_adapter.acceptance.")]
# The wheel has no shape kernel for it, so fake tensors cannot replay it.
SCHEMA_ONLY = "npu_fused_cross_entropy_loss_with_max_sum"


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    env = clean_env(PYTHONPATH=str(Path(__file__).parent / "recording"), CONTRACT_CALLS=str(folder))
    wanted = {}
    for call in REPLAYED:
        wanted.setdefault(str(file_testing(call)), []).append([call.module, call.name])
    env["CONTRACT_WANTED"] = json.dumps(wanted)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "until_covered",
        "-m",
        "not slow",
        *wanted,
    ]
    run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=550)
    assert run.returncode == 0, run.stdout[-4000:]
    calls = [pickle.loads(path.read_bytes()) for path in sorted(folder.iterdir())]
    return list({call["kind"]: call for call in calls}.values())


def file_testing(call):
    """The test of ``ops/NAME``: ``unit/test_NAME_ops.py`` if it exists, or its parity file."""
    if not call.module.startswith("npu_adapter.ops."):
        pytest.fail(f"{call.module} calls {call.name}. Move that call to npu_adapter/ops.")
    kernel = call.module.split(".")[2]
    unit = ROOT / f"tests/unit/test_{kernel}_ops.py"
    return unit if unit.exists() else ROOT / f"tests/parity/test_{kernel}.py"


def misfits(calls):
    import torch

    def fits(call, schema):
        positional = [argument.name for argument in schema.arguments if not argument.kwarg_only]
        free = {argument.name for argument in schema.arguments} - set(positional[: call.positional])
        return call.positional <= len(positional) and set(call.keywords) <= free

    overloads = torch._C._jit_get_schemas_for_operator
    return [c for c in calls if not any(fits(c, s) for s in overloads(f"npu::{c.name}"))]


def layout(value):
    """Shapes and dtypes, from tensors or from their recorded descriptions."""
    if isinstance(value, list | tuple):
        return [layout(item) for item in value]
    if isinstance(value, dict):
        return tuple(value["shape"]), value["dtype"]
    return (tuple(value.shape), value.dtype) if hasattr(value, "shape") else None


def replay(calls):
    import torch
    from torch._subclasses import FakeTensorMode
    from torch.utils._pytree import tree_leaves

    def built(value):
        if isinstance(value, list):
            return [built(item) for item in value]
        if not isinstance(value, dict):
            return value
        if value["device"] == "cpu":
            return torch.tensor(value["values"], dtype=value["dtype"])
        tensor = torch.empty_strided(
            value["shape"], value["stride"], dtype=value["dtype"], device="npu:0"
        )
        return tensor.requires_grad_(tensor.is_floating_point())

    def answer(call):
        args, kwargs = built(call["args"]), {k: built(v) for k, v in call["kwargs"].items()}
        name, _, overload = call["op"].partition(".")
        results = getattr(getattr(torch.ops.npu, name), overload)(*args, **kwargs)
        first = tree_leaves(results)[0]
        if first.requires_grad:
            first.backward(torch.empty_like(first))
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        return {"results": layout(results), "gradients": [layout(t.grad) for t in inputs]}

    torch.npu.set_device(0)
    answers = []
    for call in calls:
        try:
            with FakeTensorMode(), torch.autograd.set_multithreading_enabled(False):
                answers.append(answer(call))
        except Exception as error:
            answers.append(f"{type(error).__name__}: {error}"[:300])
    return answers


def computes(call, expected):
    """Whether the emulator's kernel returned what the wheel's shape kernel promises."""
    found = layout(call["results"])
    if not isinstance(found, list):
        return found == expected
    # The shape kernel of attention's backward gives None where its C++ gives a tensor.
    return all(e is None or e == f for e, f in zip(expected, found, strict=True))


def test_calls_bind_to_the_real_schemas(wheel):
    misspelt = sources.OperatorCall("here", 0, "npu_rms_norm", 2, ["eps"])
    assert "npu_rms_norm" in {call.name for call in CALLS}
    assert wheel.ask(misfits, [*CALLS, misspelt]) == [misspelt]


def test_every_call_was_recorded(recorded):
    seen = {(call["caller"], call["op"].partition(".")[0]) for call in recorded}
    assert [call for call in REPLAYED if (call.module, call.name) not in seen] == []


def test_same_shapes_dtypes_and_gradients(recorded, wheel, emulator):
    differences = {}
    answers = zip(
        recorded, wheel.ask(replay, recorded), emulator.ask(replay, recorded), strict=True
    )
    for call, real, emulated in answers:
        if isinstance(real, str) and call["op"].startswith(SCHEMA_ONLY):
            real = emulated
        if isinstance(real, str) or real != emulated or not computes(call, real["results"]):
            differences[call["op"], isinstance(real, str)] = (
                f"{call['op']} from {call['caller']} on {layout(call['args'])}\n"
                f"  wheel:    {real}\n  emulator: {emulated}\n  computed: {layout(call['results'])}"
            )
    assert not differences, "\n".join(differences.values())
