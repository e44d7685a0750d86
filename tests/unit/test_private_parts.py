"""The private parts of torch and CPython: each still does its job, and all uses are gathered."""

import argparse
import ast
import functools
import inspect
import multiprocessing
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import ROOT, on_npu

PACKAGE = ROOT / "npu_adapter"
GATHERED = [PACKAGE / "torch_compat.py", PACKAGE / "python_compat.py"]
# The emulator and the planner are a device backend. The acceptance test makes the calls that
# Megatron makes.
EXEMPT = [PACKAGE / "emulator", PACKAGE / "planning", PACKAGE / "acceptance"]
# Documented, for all their underscores.
PUBLIC = ("_foreach_", "_exit", "_load_from_state_dict")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and not name.startswith(PUBLIC)


@functools.cache
def known_private_names():
    """Those of torch's main classes, and those that are gathered already."""
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DeviceMesh, DTensor

    owners = DTensor, DeviceMesh, FSDPModule, dist.ProcessGroup, torch.nn.Module()
    nodes = [node for path in GATHERED for node in ast.walk(ast.parse(path.read_text()))]
    gathered = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    # torch_npu has a _C and a _distributed_c10d too. torch's are found through their import.
    names = {*gathered, *(name for owner in owners for name in dir(owner))}
    return set(filter(is_private, names)) - {"_C", "_distributed_c10d"}


def private_uses(source):
    nodes = list(ast.walk(ast.parse(source)))
    theirs, found = set(), []
    for node in (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)):
        for alias in node.names:
            parts = [*filter(None, getattr(node, "module", "").split(".")), *alias.name.split(".")]
            if parts[0] == "torch" or parts[0] in sys.stdlib_module_names:
                theirs.add(alias.asname or alias.name.partition(".")[0])
                found += filter(is_private, parts)
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner, name = ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr"):
            owner, name = ast.unparse(node.args[0]), str(getattr(node.args[1], "value", ""))
        else:
            continue
        is_known = owner != "self" and name in known_private_names()
        if is_private(name) and (is_known or owner.partition(".")[0] in theirs):
            found.append(name)
    return found


def test_no_other_module_uses_a_private_part():
    files = [*PACKAGE.rglob("*.py"), *ROOT.glob("patches/**/*.py"), ROOT / "npu_adapter_verl.py"]
    files = [f for f in files if not any(map(f.is_relative_to, GATHERED + EXEMPT))]
    uses = {str(f.relative_to(ROOT)): private_uses(f.read_text(encoding="utf-8")) for f in files}
    assert not {file: names for file, names in uses.items() if names}, "move them to *_compat.py"


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils._pytree import tree_map",
        "import torch.distributed as d; d._anything()",
        "import sys; sys._getframe()",
        "tensor._local_tensor",
        "getattr(module, '_forward_hooks')",
    ],
)
def test_the_search_finds(source):
    assert private_uses(source)


def mesh_of_all():
    return dist.init_device_mesh("npu", (1, 1, 2), mesh_dim_names=("a", "b", "c"))


def check_version_counter(compat):
    tensor = torch.zeros(1)
    before = compat.version_counter(tensor)
    tensor.view(1).add_(1)
    assert compat.version_counter(tensor) > before


def check_without_modes(compat):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter, torch.device("meta"), compat.without_modes():
        product = torch.ones(2, 2) @ torch.ones(2, 2)
    assert product.is_cpu and not counter.get_total_flops()


def check_in_dispatch_mode(compat):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        assert compat.in_dispatch_mode()
    assert not compat.in_dispatch_mode()


def check_view_base(compat):
    tensor = torch.zeros(2)
    assert compat.view_base(tensor[1:]) is tensor and compat.view_base(tensor) is None


def check_fused_adamw(compat):
    weight, gradient, average, square = ([torch.full((1,), x)] for x in (1.0, 4.0, 0.0, 0.0))
    rates = {"lr": 0.25, "beta1": 0.5, "beta2": 0.5, "weight_decay": 0.0, "eps": 0.0}
    compat.fused_adamw(weight, gradient, average, square, count=torch.ones(1), **rates)
    assert torch.cat([*weight, *average, *square]).tolist() == pytest.approx([0.75, 2, 8])


def check_argument_names(compat):
    assert compat.argument_names(torch.ops.aten.mm.default) == ["self", "mat2"]


def check_map_only(compat):
    assert compat.map_only(int, str, {"a": [1, (2, None)]}) == {"a": ["1", ("2", None)]}


def check_forward_hooks(compat):
    linear, everywhere = torch.nn.Linear(1, 1), torch.nn.modules.module
    assert not list(compat.forward_hooks([linear]))
    linear.register_forward_pre_hook(min)
    linear.register_forward_hook(max)
    with (
        everywhere.register_module_forward_pre_hook(abs),
        everywhere.register_module_forward_hook(sum),
    ):
        assert set(compat.forward_hooks([linear])) == {min, max, abs, sum}


def check_has_gradient_hooks(compat):
    for register in ("register_hook", "register_post_accumulate_grad_hook"):
        weight = torch.ones(1, requires_grad=True)
        assert not compat.has_gradient_hooks(weight)
        getattr(weight, register)(print)
        assert compat.has_gradient_hooks(weight)


def check_backward_hooks(compat):
    linear, everywhere = torch.nn.Linear(1, 1), torch.nn.modules.module
    assert not list(compat.backward_hooks([linear]))
    linear.register_full_backward_pre_hook(min)
    linear.register_full_backward_hook(max)
    with (
        everywhere.register_module_full_backward_pre_hook(abs),
        everywhere.register_module_full_backward_hook(sum),
    ):
        assert set(compat.backward_hooks([linear])) == {min, max, abs, sum}


def check_parameters_replaced(compat):
    model, other = torch.nn.Sequential(torch.nn.Linear(1, 1)), torch.ones(1)
    own = model[0].bias
    with compat.parameters_replaced(model, {"0.bias": other}):
        assert model[0].bias is other
    assert model[0].bias is own


def check_parameter_slots(compat):
    linear, other = torch.nn.Linear(1, 1), torch.nn.Parameter(torch.ones(1))
    compat.parameter_slots(linear)["bias"] = other
    assert linear.bias is other


def check_factories(compat):
    names = {factory.__name__ for factory in compat.factories()}
    assert {"ones", "tensor", "fft_fftfreq"} <= names


def check_register_factory(compat):
    # Activation has registered its wrapper of torch.ones.
    assert inspect.isfunction(torch.ones)
    with torch.device("meta"):
        assert torch.ones(1).is_meta

    def scripted():
        return torch.ones(2)

    assert "aten::ones" in str(torch.jit.script(scripted).graph)


def check_finished_work(compat):
    work = compat.finished_work([torch.ones(1)])
    work.wait()
    assert work.get_future().value() == [torch.ones(1)]


def check_backend_of(compat):
    assert compat.backend_of(dist.group.WORLD, torch.device("npu")).name() == "hccl"
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    wrapped = dist.new_group(backend="gloo")
    dist.set_debug_level(dist.DebugLevel.OFF)
    assert isinstance(compat.backend_of(wrapped, torch.device("cpu")), dist.ProcessGroupGloo)


def check_timeout_of(compat):
    timeout = timedelta(seconds=77)
    assert compat.timeout_of(dist.new_group(timeout=timeout), "npu") == timeout


def check_default_store(compat):
    compat.default_store().add("ranks", 1)
    dist.barrier()
    assert compat.default_store().add("ranks", 0) == 2


def check_set_timeout(compat):
    options = dist.ProcessGroupGloo._Options()
    compat.set_timeout(options, timedelta(seconds=77))
    assert type(options)._timeout.fget(options) == timedelta(seconds=77)


def check_group_around(compat):
    backend = dist.new_group(backend="gloo")._get_backend(torch.device("cpu"))
    group = compat.group_around(backend, "cpu", dist.HashStore(), dist.get_rank(), 2)
    group.allreduce([total := torch.ones(1)]).wait()
    assert total.item() == 2


def check_new_groups_named(compat):
    with compat.new_groups_named("chosen"):
        assert dist.new_group([0, 1], use_local_synchronization=True).group_name == "chosen"
    assert dist.new_group().group_name != "chosen"


def check_collective_device(compat):
    assert compat.collective_device(dist.new_group(backend="gloo")) == "cpu"
    assert compat.collective_device(dist.group.WORLD) == "npu"


def check_flatten_mesh(compat):
    assert compat.flatten_mesh(mesh_of_all()["b", "c"]).mesh.tolist() == [0, 1]


def check_concatenate_meshes(compat):
    mesh = mesh_of_all()
    assert compat.concatenate_meshes(mesh["a"], mesh["c"]).mesh.tolist() == [[0, 1]]


def check_dtensor_around(compat):
    from torch.distributed.tensor import Shard

    mesh, local = mesh_of_all()["c"], torch.full((2,), float(dist.get_rank()))
    on_host = compat.dtensor_around(local, mesh, [Shard(0)], (4,), (1,))
    assert on_host.to_local().device.type == "cpu"
    whole = compat.dtensor_around(local.npu(), mesh, [Shard(0)], (4,), (1,)).full_tensor()
    assert whole.tolist() == [0, 0, 1, 1]


def check_local_shard(compat):
    from torch.distributed.tensor import DTensor

    local = torch.ones(2, device="npu")
    tensor = DTensor.from_local(local, mesh_of_all()["c"]).requires_grad_()
    assert compat.local_shard(tensor).data_ptr() == local.data_ptr()
    assert compat.local_shard(tensor).grad_fn is None


def sharded_ones(group):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    return sharded_tensor.ones(spec, 4, process_group=group)


def check_is_sharded_tensor(compat):
    assert compat.is_sharded_tensor(sharded_ones(dist.new_group(backend="gloo")))
    assert not compat.is_sharded_tensor(torch.ones(1))


def check_group_of_shards(compat):
    group = dist.new_group(backend="gloo")
    assert compat.group_of_shards(sharded_ones(group)) is group


def check_map_shards(compat):
    negated = compat.map_shards(torch.neg, sharded_ones(dist.new_group(backend="gloo")))
    assert (negated.size(), negated.local_tensor().tolist()) == ((4,), [-1, -1])


def check_compiler_failure(compat):
    with pytest.raises(compat.compiler_failure()) as failure:
        torch.compile(lambda x: x + 1, backend=lambda *_: 1 / 0)(torch.ones(1))
    assert isinstance(failure.value.inner_exception, ZeroDivisionError)


def check_compiled_autograd(compat):
    graphs, x = [], torch.ones(1, requires_grad=True)

    def compiler(graph):
        graphs.append(graph)
        return torch.compile(graph, backend="eager")

    with compat.compiled_autograd(compiler):
        (x * 3).backward()
    assert (len(graphs), x.grad.item()) == (1, 3)


def check_finish_backward(compat):
    from unittest import mock

    from torch.distributed.fsdp import fully_shard

    model = fully_shard(torch.nn.Linear(2, 2, device="npu"), mesh=mesh_of_all()["c"])
    # As under compiled autograd, the callback is dropped.
    with mock.patch.object(torch.autograd.Variable, "_execution_engine") as engine:
        engine.run_backward = torch._C._ImperativeEngine().run_backward
        model(torch.full((1, 2), float(dist.get_rank()), device="npu")).sum().backward()
    assert engine.queue_callback.called
    compat.finish_backward(model)
    assert model.weight.grad.full_tensor().tolist() == [[0.5, 0.5]] * 2


def functions_of(path):
    return [n.name for n in ast.parse(path.read_text()).body if isinstance(n, ast.FunctionDef)]


def run_checks(names):
    import traceback

    from npu_adapter import torch_compat

    failures = {}
    for name in names:
        try:
            globals()[f"check_{name}"](torch_compat)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


@functools.cache
def failures_by_rank():
    return on_npu(run_checks, functions_of(GATHERED[0]), world=2)


@pytest.mark.parametrize("name", functions_of(GATHERED[0]))
def test_torch(name):
    for failures in failures_by_rank():
        assert name not in failures, failures[name]


def test_python_has_a_test_for_each():
    assert all(f"test_{name}" in globals() for name in functions_of(GATHERED[1]))


def test_inherited_by_children():
    """test_activation.py starts a real child."""
    from npu_adapter.python_compat import inherited_by_children

    inherited_by_children()["probe"] = "handed down"
    try:
        child = multiprocessing.get_context("spawn").Process()
    finally:
        del inherited_by_children()["probe"]
    assert "handed down" in repr(vars(child))


def test_actions_of():
    from npu_adapter.python_compat import actions_of

    parser = argparse.ArgumentParser()
    parser.add_argument_group().add_argument("--first", "--alias")
    assert actions_of(parser)["--alias"].dest == "first" and "--fir" not in actions_of(parser)


def test_after_conversion_sees_the_new_parameters_of_a_child():
    from npu_adapter.torch_compat import AfterConversion

    seen = []

    class Child(AfterConversion, torch.nn.Linear):
        def after_conversion(self):
            seen.append(self.weight.device.type)

    torch.nn.Sequential(Child(2, 2, device="meta")).to_empty(device="cpu")
    assert seen == ["cpu"]
