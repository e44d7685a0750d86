"""The product uses, and the emulator offers, only what the wheel has."""

import inspect
import pkgutil
import types

from tests.contract import sources


def resolve(name):
    try:
        return pkgutil.resolve_name(name.replace(".", ":", 1))
    except AttributeError:
        return pkgutil.resolve_name(name)


def missing(names):
    def exists(name):
        try:
            resolve(name)
        except (AttributeError, ImportError):
            return False
        return True

    return [name for name in names if not exists(name)]


def offered():
    """The emulator's public names, down to the members of its classes."""
    import torch_npu

    def walk(path, owner):
        for name in getattr(owner, "__all__", None) or vars(owner):
            value = getattr(owner, name)
            is_module = isinstance(value, types.ModuleType)
            if is_module and not value.__name__.startswith("torch_npu."):
                continue
            is_listed = name in getattr(owner, "__all__", ())
            if is_listed or not name.startswith("_"):
                yield f"{path}.{name}"
                if is_module or isinstance(value, type):
                    yield from walk(f"{path}.{name}", value)

    private = [f"torch_npu.npu.{name}" for name in torch_npu.npu._device.__all__]
    operators = [f"torch_npu.{name}" for name in vars(torch_npu) if name.startswith("npu_")]
    return sorted({*walk("torch_npu", torch_npu), *private, *operators})


def parameters(names):
    """The names of the parameters, for each callable that lists them all."""
    found = {}
    for name in names:
        try:
            listed = inspect.signature(resolve(name)).parameters.values()
        except (AttributeError, TypeError, ValueError):
            continue
        if not any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in listed):
            found[name] = [p.name for p in listed]
    return found


def schemas(names=None):
    """The overloads of the given operators, or of all that there are."""
    import torch

    found = {}
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith("npu::") and (names is None or schema.name in names):
            found.setdefault(schema.name, set()).add(str(schema))
    return found


def test_the_products_names_exist(wheel):
    used = sources.names()
    assert {"torch_npu.npu._lazy_call", "torch_npu.npu_rms_norm"} <= set(used)
    absent = wheel.ask(missing, [*used, "torch.npu.nvtx"])
    assert {name: used.get(name) for name in absent} == {"torch.npu.nvtx": None}


def test_the_emulator_offers_no_name_that_the_wheel_lacks(wheel, emulator):
    names = emulator.ask(offered)
    assert {"torch_npu.npu.Stream.wait_stream", "torch_npu.npu.amp.autocast"} <= set(names)
    assert wheel.ask(missing, names) == []


def test_the_emulator_takes_no_parameter_that_the_wheel_lacks(wheel, emulator):
    emulated = emulator.ask(parameters, emulator.ask(offered))
    real = wheel.ask(parameters, list(emulated))
    assert "torch_npu.npu.get_device_properties" in real
    assert {name: real[name][: len(emulated[name])] for name in real} == {
        name: emulated[name] for name in real
    }


def test_the_emulators_schemas_are_the_wheels(wheel, emulator):
    emulated = emulator.ask(schemas)
    real = wheel.ask(schemas, list(emulated))
    assert "npu::npu_rms_norm" in emulated
    differences = [
        f"emulator: {schema}\nwheel:    {real.get(name)}"
        for name, overloads in emulated.items()
        for schema in overloads - real.get(name, set())
    ]
    assert not differences, "\n".join(differences)
