"""Other adapters in the same process. Each is played by a module of the real one's name."""

import importlib
import pickle
import sys

import pytest

from tests.support.errors import error_of
from tests.support.gpt import Job, train
from tests.support.ranks import npu_env, on_bare_torch, on_npu

# Like the real ones, it wraps torch first and then imports Megatron.
ADAPTOR = """
import torch
found = torch.zeros, torch.distributed.all_reduce
torch.zeros = lambda *args, **kwargs: found[0](*args, **kwargs)
import megatron.core
"""
PATCHER = "class MindSpeedPatchesManager:\n    patches_info = {'torch.compile': None}"
TRANSFER = "torch_npu.contrib.transfer_to_npu"
OWNERS = {"mindspeed.megatron_adaptor": "MindSpeed", "megatron_adaptor": "MegatronAdaptor"}


def write(folder, module, source):
    path = folder.joinpath(*module.split(".")).with_suffix(".py")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)


@pytest.fixture
def site(tmp_path):
    """Holds a Megatron to which no patch would fit."""
    write(tmp_path, "megatron.core.__init__", "device = 'cuda'")
    return tmp_path


def import_in_order(site, *modules):
    import multiprocessing

    import torch

    sys.path.insert(0, str(site))
    stock = torch.zeros, torch.distributed.all_reduce
    errors = [error_of(importlib.import_module, module) for module in modules]
    adapter = sys.modules["npu_adapter"]
    owner = next((sys.modules[name] for name in OWNERS if name in sys.modules), None)
    return {
        "errors": errors,
        "states": {(record.state, record.reason) for record in adapter.status()},
        "found stock torch": owner and owner.found == stock,
        "device": getattr(sys.modules.get("megatron.core"), "device", None),
        "child is adapted": b"sitecustomize.py"
        in pickle.dumps(multiprocessing.current_process()._config["npu_adapter"]),
    }


def imports(site, *modules):
    return on_bare_torch(import_in_order, site, *modules, env=npu_env())


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("module", OWNERS)
def test_every_patch_makes_way_in_either_order(site, module, first):
    write(site, module, ADAPTOR)
    order = [module, "npu_adapter"] if first else ["npu_adapter", module]
    results = imports(site, *order)
    reason = f"{OWNERS[module]} adapts Megatron in this process ({module} is imported)"
    results[0]["states"] = {state for state in results[0]["states"] if state[0] != "disabled"}
    assert results[0] == {
        "errors": [None, None],
        "states": {("skipped", reason)},
        "found stock torch": True,
        "device": "cuda",
        "child is adapted": False,
    }
    assert results.output.count("all patches are disabled") == 1


def test_mindspeeds_patcher_is_noticed_without_its_adaptor(site):
    write(site, "mindspeed.patch_utils", PATCHER)
    (result,) = imports(site, "npu_adapter", "mindspeed.patch_utils", "megatron.core")
    assert (result["errors"], result["device"]) == ([None] * 3, "cuda")
    assert any("MindSpeed adapts" in reason for _, reason in result["states"])


def test_the_empty_mindspeed_of_pypi_changes_nothing(site):
    write(site, "mindspeed.__init__", "")
    (result,) = imports(site, "mindspeed", "npu_adapter", "mindspeed.megatron_adaptor")
    assert "ModuleNotFoundError" in result["errors"][2]
    assert "skipped" not in {state for state, _ in result["states"]}
    assert result["child is adapted"]


def test_a_neighbour_that_fails_to_import_does_not_leave_megatron_unadapted_in_silence(site):
    write(site, "megatron_adaptor", "import a_missing_package")
    (result,) = imports(site, "npu_adapter", "megatron_adaptor", "megatron.core")
    assert "was disabled for MegatronAdaptor" in result["errors"][2]


def import_after_megatron(site):
    sys.path.insert(0, str(site))
    return error_of(importlib.import_module, "megatron_adaptor"), train(Job(steps=1))["losses"]


def test_after_megatron_it_is_refused_and_the_adapter_carries_on(tmp_path):
    write(tmp_path, "megatron_adaptor", "raise SystemExit('it ran')")
    ((error, losses),) = on_npu(import_after_megatron, tmp_path)
    assert error.startswith("ConflictError: MegatronAdaptor comes too late")
    assert "NPU_ADAPTER=0" in error
    assert losses[0] > 0


def transfer_first(site):
    sys.modules[TRANSFER] = type(sys)(TRANSFER)
    return transfer_outcome()


def transfer_later(site):
    import torch_npu

    torch_npu.__path__.insert(0, str(site))
    sys.modules.pop("torch_npu.contrib", None)
    assert importlib.import_module(TRANSFER).found == "builtin_function_or_method"
    return *transfer_outcome(), train(Job(steps=1))["losses"]


def transfer_outcome():
    import torch

    import npu_adapter

    skipped = [(r.name, r.reason) for r in npu_adapter.status() if "transfer_to_npu" in r.reason]
    return skipped, type(torch.zeros).__name__


def test_transfer_to_npu_takes_over_only_the_scripts_cuda_calls(tmp_path):
    write(tmp_path, "contrib.__init__", "")
    write(tmp_path, "contrib.transfer_to_npu", "import torch\nfound = type(torch.zeros).__name__")
    reason = f"transfer_to_npu forwards CUDA calls in this process ({TRANSFER} is imported)"
    expected = [("cuda_calls", reason)], "builtin_function_or_method"
    assert on_bare_torch(transfer_first, tmp_path, env=npu_env()) == [expected]
    ((*outcome, losses),) = on_npu(transfer_later, tmp_path)
    assert tuple(outcome) == expected
    assert losses[0] > 0
