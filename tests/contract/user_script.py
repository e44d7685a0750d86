"""A script written for CUDA, as far as it runs without arithmetic. It reports what it saw."""

import npu_adapter  # isort: skip

import contextlib
import importlib
import json
import pkgutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist

report = {"initialised": {"adapter": torch.npu.is_initialized()}}


def import_every_target():
    from megatron.core.models.gpt import GPTModel  # noqa: F401

    from npu_adapter.patching.catalogue import built_in_patches
    from npu_adapter.patching.releases import find_megatron

    release = find_megatron().release
    # A framework's patches wait for that framework.
    patches = {patch.name: patch for patch in built_in_patches() if not patch.framework}
    for patch in patches.values():
        for target in patch.all_targets:
            # A module that is not installed leaves its patch pending, which the tests report.
            with contextlib.suppress(ModuleNotFoundError):
                if target.holds_for(release):
                    importlib.import_module(target.module)
    kinds = ("device", "kernels", "te", "features")
    for name in ("ops", "mcore", "parallel", *(f"patches.{kind}" for kind in kinds)):
        package = importlib.import_module(f"npu_adapter.{name}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    report["patches"] = {
        p.name: (p.state, p.reason) for p in npu_adapter.status() if p.name in patches
    }
    report["initialised"]["Megatron"] = torch.npu.is_initialized()


def use_the_device():
    torch.cuda.set_device("cuda:1")
    report["initialised"]["set_device"] = torch.npu.is_initialized()
    tensors = [
        torch.ones(2).cuda(),
        torch.ones(2).to("cuda"),
        torch.empty(2, device="cuda"),
        torch.nn.Linear(2, 2).cuda().weight,
    ]
    report["devices"] = [str(tensor.device) for tensor in tensors]
    as_a_library = eval(
        "torch.cuda.is_available(), tensor.is_cuda", {"torch": torch, "tensor": tensors[0]}
    )
    report["cuda is available"] = [[torch.cuda.is_available(), tensors[0].is_cuda], as_a_library]


def make_forwarded_calls():
    from npu_adapter.translation.cuda_namespace import cuda as in_megatron

    calls = [
        "synchronize()",
        "current_stream().wait_stream(cuda.Stream())",
        "Event(enable_timing=True).record()",
        "current_stream().record_event(cuda.Event(external=True)).wait()",
        "is_bf16_supported(including_emulation=False)",
        "get_device_properties(0).major > 7",
        "get_device_capability()[0]",
        "get_device_name(0)",
        "max_memory_allocated()",
        "empty_cache()",
        "manual_seed(1)",
        "set_rng_state(cuda.get_rng_state())",
        "nvtx.range_push('step')",
        "nvtx.range_pop()",
    ]
    failed = report["forwarded calls that failed"] = {}
    for where, cuda in {"script": torch.cuda, "Megatron": in_megatron}.items():
        for call in calls:
            try:
                eval(f"cuda.{call}", {"cuda": cuda})
            except Exception as error:
                failed[f"{where}: {call}"] = repr(error)


def call_gelu():
    """No kernel can run, so this sees only which one torch's GELU reaches."""
    from unittest import mock

    from npu_adapter.ops import guard

    x = torch.ones(2).cuda().requires_grad_()
    spies = {
        name: mock.Mock(return_value=torch.ones(2).cuda())
        for name in ("npu_gelu", "npu_gelu_backward")
    }
    # Nothing computes here, so the guard would find every result wrong.
    with mock.patch.multiple("torch_npu", **spies), guard.paused():
        torch.autograd.grad(torch.nn.functional.gelu(x), x, x.detach())
    report["gelu"] = {name: [c.kwargs for c in spy.call_args_list] for name, spy in spies.items()}


def make_groups():
    from megatron.core import parallel_state

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    Path("groups.yaml").write_text("tp: {min_ctas: 4, is_high_priority_stream: true}")
    # Megatron ends with a barrier, and no collective can run here.
    dist.barrier = lambda *args, **kwargs: None
    parallel_state.initialize_model_parallel(
        nccl_communicator_config_path="groups.yaml", distributed_timeout_minutes=45
    )
    group = parallel_state.get_tensor_model_parallel_group()
    groups = [dist.group.WORLD, group, dist.new_group([0], backend="nccl")]
    report["backends"] = [g._get_backend(torch.device("npu")).name() for g in groups]
    options = group._get_backend(torch.device("npu")).options
    report["group timeout"] = options._timeout.total_seconds()


def track_generators():
    from megatron.core.tensor_parallel import random

    report["seeds"], report["offsets"] = [], []
    generator = torch.npu.default_generators[1]
    for graph_safe in (False, True):
        random.model_parallel_cuda_manual_seed(
            7, use_cudagraphable_rng=graph_safe, force_reset_rng=True
        )
        before = generator.initial_seed()
        with random.get_cuda_rng_tracker().fork():
            inside = generator.initial_seed()
            generator.set_offset(8)
        report["seeds"].append([before, inside, generator.initial_seed()])
        outside = generator.get_offset()
        with random.get_cuda_rng_tracker().fork():
            report["offsets"].append([outside, generator.get_offset()])


if __name__ == "__main__":
    import_every_target()
    use_the_device()
    make_forwarded_calls()
    call_gelu()
    make_groups()
    track_generators()
    report["emulator loaded"] = "npu_adapter.emulator.native" in sys.modules
    Path(sys.argv[1]).write_text(json.dumps(report))
