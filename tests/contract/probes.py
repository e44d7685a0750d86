"""Behaviour that the wheel shows without a card. Each probe runs in a fresh process, and holds
one expression per line; the answer is its value, or the type of its error.

The wheel cannot do arithmetic here, so tensors are filled on the host and then moved.
"""

import datetime
import io
import multiprocessing
import os
import textwrap

PROBES = {
    "nothing initialises the device early": """
        npu.device_count()
        npu.is_available()
        npu.default_generators
        npu.get_device_capability()
        npu.get_device_name(0)
        npu.memory_stats()
        npu.memory_allocated()
        npu.empty_cache()
        torch.manual_seed(3) and None
        torch.ones(2).is_pinned()
        torch.accelerator.current_accelerator()
        torch.cuda.is_available()
        npu.is_initialized()
    """,
    "set_device initialises": """
        npu.set_device(1)
        npu.is_initialized(), len(npu.default_generators), npu.current_device()
        npu.set_device(-1), npu.current_device()
        npu.set_device("npu:2"), npu.current_device()
        npu.set_device("npu"), npu.current_device()
        npu.set_device("cuda:0")
        npu.set_device("cpu")
        npu.set_device(8)
    """,
    "is_bf16_supported initialises": "npu.is_bf16_supported(), npu.is_initialized()",
    "get_device_name initialises": "npu.get_device_name(), npu.is_initialized()",
    "get_rng_state initialises": "len(npu.get_rng_state()), npu.is_initialized()",
    "pinning initialises": "torch.empty(2, pin_memory=True).is_pinned(), npu.is_initialized()",
    "a generator initialises": "torch.Generator('npu').device, npu.is_initialized()",
    "an event initialises": "npu.Event().query(), npu.is_initialized()",
    "autocast initialises": "torch.autocast('npu').fast_dtype, npu.is_initialized()",
    "a CPU optimizer initialises": """
        (weight := torch.ones(2, requires_grad=True)).sum().backward()
        torch.optim.AdamW([weight]).step(), npu.is_initialized()
    """,
    "visible devices are read late": """
        visible("2,5"), npu.device_count()
        visible(""), npu.device_count()
        visible("5,2"), npu.device_count()
        visible("0,1,"), npu.device_count()
        visible("0, 1"), npu.device_count()
        visible("x"), npu.device_count()
    """,
    "fork": """
        in_fork("torch.ones(1).npu().device")
        npu.init()
        in_fork("npu.is_initialized(), npu._is_in_bad_fork()")
        in_fork("npu.current_device()")
        in_fork("torch.ones(1).npu()")
        in_fork("npu.device_count()")
    """,
    "properties": """
        (properties := npu.get_device_properties(0)).name
        properties.major, properties.minor, properties.warp_size, properties.gcnArchName
        properties.total_memory, npu.mem_get_info()[1]
        npu.get_device_properties(device=0)
        npu.get_device_properties(device_name="npu:1").name
        npu.get_device_properties("cuda")
        npu.get_device_properties(8)
        npu.get_device_name(device=0)
        environ.update(TORCH_NPU_DEVICE_CAPABILITY="8.0"), npu.get_device_capability()
    """,
    "lazy calls": """
        npu._lazy_call(print, seed=True)
        npu._lazy_call(lambda seen=(order := []): seen.append(1)), order
        npu._lazy_call(lambda: order.append(2)), npu.manual_seed(5), order
        npu.initial_seed(), order
        npu._lazy_call(lambda: order.append(3)), order
    """,
    "a failing lazy call": """
        npu.set_rng_state(torch.zeros(5, dtype=torch.uint8))
        npu.init()
    """,
    "generators": """
        npu.set_device(1), npu.manual_seed_all(258), (state := npu.get_rng_state())
        npu.get_rng_state("cuda")
        npu.get_rng_state(torch.device("cuda", 0))
        npu.get_rng_state("cpu")
        npu.manual_seed(7), [g.initial_seed() for g in npu.default_generators]
        npu.set_rng_state(torch.full((8,), 1, dtype=torch.uint8), -1)
        [g.initial_seed() for g in npu.default_generators]
        (generator := torch.Generator("npu")).device, generator.initial_seed()
        generator.set_state(torch.zeros(15, dtype=torch.uint8))
        generator.set_state(torch.get_rng_state())
        generator.set_state(torch.zeros(16))
        generator.set_state(torch.ones(16, dtype=torch.uint8))
        generator.set_state(state.npu())
        generator.set_offset(6)
        generator.manual_seed(9).set_offset(8).get_state()
        generator.manual_seed(9).get_offset()
        (shared := generator.graphsafe_get_state()) and (copied := generator.clone_state()) and 0
        generator.set_offset(4) and (shared.get_offset(), copied.get_offset())
        generator.graphsafe_set_state(copied) and copied.set_offset(16) and generator.get_offset()
        generator.graphsafe_set_state(torch.Generator())
        torch.rand(2, generator=generator)
    """,
    "tensors": """
        npu.set_device(1), (x := torch.arange(4.0).npu()).device
        x.is_npu, x.is_cuda, x.type(), x.cpu(), x.get_device(), x.is_pinned()
        torch.ones(2, dtype=torch.bfloat16).npu().type()
        isinstance(x, npu.FloatTensor), isinstance(x, npu.HalfTensor), npu.LongTensor.dtype
        isinstance(x.cpu(), npu.FloatTensor), isinstance(x, torch.FloatTensor)
        npu.LongTensor([1, 2]).cpu(), npu.FloatTensor(2, 3).shape, npu.FloatTensor(2).device
        torch.ones(2).type(npu.HalfTensor).type(), torch.ones(2).type("torch.npu.IntTensor").device
        torch.empty(1, device=0).device, torch.device(2), torch.ones(1).to(3).device
        torch.empty(1, device="npu").device == torch.device("npu")
        torch.ones(1).cuda()
        x.numpy()
        x.pin_memory()
        x.double().dtype, x.to(torch.float64).dtype, x.type(torch.float64).dtype
        torch.ones(2, dtype=torch.float64).npu().dtype
        torch.ones(2).to("npu", torch.float64).dtype
        x.to("cpu", non_blocking=True).is_pinned(), x.cpu().is_pinned()
        x.view(2, 2).t().stride(), x[1:].storage_offset(), x.untyped_storage().device
        x.record_stream(npu.Stream())
        x.untyped_storage().resize_(0).nbytes(), x.untyped_storage().device
    """,
    "modules": """
        (weight := (layer := torch.nn.Linear(2, 2)).weight) is layer.to("npu").weight
        weight is layer.cpu().weight, weight is layer.npu().weight, weight.device
        torch.utils.checkpoint.DefaultDeviceType.get_device_type()
    """,
    "saving": """
        reloaded(torch.arange(3.0).npu(1)).device
        reloaded(torch.arange(3.0).npu(), map_location="cpu")
        reloaded(torch.arange(3.0), map_location="npu").device
    """,
    "streams": """
        (side := npu.Stream()) == npu.current_stream(), npu.current_stream() == npu.default_stream()
        isinstance(side, torch.Stream), isinstance(npu.Event(), torch.Event), side.device
        hasattr(side, "npu_stream"), hasattr(side, "cuda_stream")
        inside(npu.stream(side), lambda: npu.current_stream() == side), npu.current_stream() == side
        inside(npu.stream(None), lambda: npu.current_stream() == npu.default_stream())
        inside(npu.stream(npu.Stream(2, priority=-1)), npu.current_device), npu.current_device()
        inside(npu.device(3), npu.current_device), npu.current_device()
        npu.Stream(device="cuda")
        npu.current_stream("cuda")
        npu.synchronize("cuda:0")
        npu.Event(external=True)
        npu.Stream.priority_range()
        side.wait_stream(npu.current_stream()), side.synchronize(), npu.synchronize()
        (event := side.record_event()).synchronize(), event.query(), type(event) is npu.Event
        type(event.elapsed_time(side.record_event()))
        npu.Event(enable_timing=True).elapsed_time(event)
        len({side, side, npu.current_stream(), npu.current_stream()})
    """,
    "autocast": """
        npu.get_autocast_dtype(), torch.get_autocast_dtype("npu"), npu.get_amp_supported_dtype()
        inside(npu.amp.autocast(), npu.is_autocast_enabled), npu.is_autocast_enabled()
        inside(torch.autocast("cuda"), npu.is_autocast_enabled)
        npu.amp.GradScaler(4.0, 2.0, 0.5, 10, False).is_enabled()
        npu.amp.GradScaler(enabled=False).get_scale()
    """,
    "memory": """
        (x := torch.empty(1000, device="npu")).numel(), npu.memory_allocated()
        (x := None), npu.memory_allocated(), npu.max_memory_allocated()
        npu.reset_peak_memory_stats(), npu.max_memory_allocated()
        (x := torch.empty(128, device="npu")).numel(), npu.memory_allocated()
        npu.memory_stats()["allocation.all.current"], npu.memory_allocated(1)
        torch.accelerator.memory_allocated()
        npu.memory_allocated("cuda")
    """,
    "an Ascend script's preamble": """
        npu.set_compile_mode(jit_compile=False), npu.set_option({}), npu.is_initialized()
        npu.set_option("jitCompile")
        setattr(npu.config, "allow_internal_format", False), npu.is_initialized()
        npu.config.allow_internal_format
        npu.matmul.allow_hf32, npu.conv.allow_hf32
        setattr(npu.matmul, "allow_hf32", True), npu.matmul.allow_hf32
        npu.is_jit_compile_false(), npu.is_initialized()
        npu.get_soc_version()
    """,
    "transfer_to_npu": """
        __import__("torch_npu.contrib.transfer_to_npu") and torch.cuda.is_available()
        torch.cuda.set_device("cuda:1"), torch.cuda.current_device(), torch.cuda.device_count()
        (x := torch.ones(2).cuda()).device, x.is_cuda, torch.ones(2).to("cuda:2").device
        torch.empty(1, device="cuda").device, x.new_empty(1, device=torch.device("cuda:3")).device
        torch.asarray([1], device="cuda").is_npu
        torch.nn.Linear(1, 1).cuda().weight.device, torch.nn.Linear(1, 1).to("cuda").bias.device
        torch.Generator("cuda").device, len(torch.cuda.default_generators)
        torch.cuda.get_device_capability(), torch.cuda.DoubleTensor.dtype, torch.jit.script(len)
        inside(torch.autocast("cuda"), npu.is_autocast_enabled)
        inside(torch.device("cpu"), lambda: torch.empty(1).device)
        reloaded(torch.ones(1), map_location="cuda:2").device
        join("nccl"), dist.get_backend(), dist.get_backend(dist.new_group(backend="nccl"))
    """,
    "ranges": """
        npu.mstx.range_push(msg="step")
        npu.mstx.range_push(message="step")
        npu.mstx.range_pop()
        npu.mstx.range_end(npu.mstx.range_start("step")), npu.mstx.mark("here")
    """,
    "backend names": """
        hasattr(dist, "ProcessGroupNCCL"), dist.is_nccl_available(), dist.Backend.HCCL
        join("nccl")
    """,
    "the default backend": "join(None), dist.get_backend(), dist.get_backend_config()",
    "group options": """
        (options := HCCL.Options()).hccl_config, options.is_high_priority_stream, options.group_id
        HCCL.Options(is_high_priority_stream=True)
        options.config
        setattr(options, "config", 1)
        options.hccl_config.update(hccl_buffer_size=1), options.hccl_config
        setattr(options, "hccl_config", {"hccl_buffer_size": 1.5})
        setattr(options, "hccl_config", {"hccl_buffer_size": 64}), options.hccl_config
        setattr(options, "is_high_priority_stream", True)
        join("hccl"), dist.get_backend(), dist.get_backend_config()
        (made := backend(dist.new_group([0], minutes(40), pg_options=options))).name()
        made.options.is_high_priority_stream, made.options.hccl_config, made.options._timeout
        made.options.global_ranks_in_group, made.options.group_id
        backend(dist.new_group([0], pg_options="other")).options.hccl_config
        isinstance(made, HCCL), made.supports_coalescing, made.supports_splitting
        HCCL(dist.HashStore(), 0, 1).size(), HCCL(dist.HashStore(), 0, 1, HCCL.Options()).rank()
        made.abort(), made.abort_hccl_comm("test"), dist.destroy_process_group()
    """,
    "refused collectives": """
        join("hccl"), (x := torch.ones(2, 3).npu()).shape
        dist.all_reduce(torch.ones(2))
        dist.all_reduce(x.t())
        dist.broadcast(x[:, :2], 0)
        dist.all_gather_into_tensor(x, x.t())
        dist.reduce_scatter_tensor(x, x.t())
        dist.all_to_all_single(x, x.t())
        dist.recv(x)
        dist.gather(x, [x], group_dst=0)
        dist.gather(torch.ones(1), [torch.ones(1)], group_dst=0)
        backend(dist.group.WORLD).gather([[x]], [x])
        dist.monitored_barrier()
    """,
}


def run(source):
    import torch
    import torch_npu

    scope = {"torch": torch, "npu": torch.npu, "dist": torch.distributed, "environ": os.environ}
    scope["HCCL"] = torch_npu._C._distributed_c10d.ProcessGroupHCCL
    scope["minutes"] = lambda count: datetime.timedelta(minutes=count)
    scope["visible"] = lambda ids: os.environ.update(ASCEND_RT_VISIBLE_DEVICES=ids)
    scope["backend"] = lambda group: group._get_backend(torch.device("npu"))
    scope["in_fork"] = lambda line: _in_fork(line, scope)
    scope.update(inside=_inside, join=_join, reloaded=_reloaded)
    return [(line, _answer(line, scope)) for line in textwrap.dedent(source).strip().splitlines()]


def _answer(line, scope):
    compiled = compile(line, "<probe>", "eval")
    try:
        return repr(eval(compiled, scope))
    except Exception as error:
        return f"raises {type(error).__name__}"


def _in_fork(line, scope):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=lambda: theirs.send(_answer(line, scope)))
    child.start()
    answer = ours.recv() if ours.poll(30) else "no answer"
    child.kill()
    return answer


def _inside(context, function):
    with context:
        return function()


def _join(backend):
    import torch

    torch.npu.set_device(0)
    torch.distributed.init_process_group(
        backend, store=torch.distributed.HashStore(), rank=0, world_size=1
    )


def _reloaded(value, **options):
    import torch

    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)
