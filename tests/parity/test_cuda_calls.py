"""Reference: the same script without the adapter."""

import importlib.util
import pickle
import pkgutil
import re
from unittest import mock

import pytest
import torch

from tests.support.errors import error_of
from tests.support.ranks import on_npu, on_reference


def cuda_script():
    torch.cuda.set_device(0)
    torch.cuda.manual_seed(1)
    torch.random.default_generator.manual_seed(1)
    layer = torch.nn.Linear(4, 3).cuda()
    x = torch.arange(8.0, device="cuda").view(2, 4) + torch.ones(4).to("cuda:0")
    stream = torch.cuda.Stream(device="cuda")
    with torch.cuda.stream(stream):
        layer(x + torch.zeros_like(x, device="cuda")).square().sum().backward()
    torch.cuda.synchronize("cuda")
    return layer.weight.grad


def test_a_cuda_script_computes_the_same():
    torch.testing.assert_close(on_npu(cuda_script)[0], on_reference(cuda_script)[0])


def events():
    import torch_npu

    from npu_adapter.errors import UnsupportedError
    from npu_adapter.translation.cuda_namespace import cuda as translated

    for cuda in (torch.cuda, translated):

        class Named(cuda.Event):
            pass

        stream = cuda.Stream()
        made = [cuda.Event(external=True), cuda.Event(), Named(), stream.record_event()]
        for event in made:
            stream.wait_event(stream.record_event(event))
            event.synchronize()
        assert all(isinstance(event, cuda.Event) and event.query() for event in made)
        assert [isinstance(event, Named) for event in made] == [False, False, True, False]
        assert cuda.is_bf16_supported(including_emulation=False)
        with mock.patch.object(torch_npu.npu, "is_current_stream_capturing", lambda: True):
            made[2].record()
            with pytest.raises(UnsupportedError, match="cannot be captured"):
                made[0].record()


def test_events_take_cudas_arguments():
    on_npu(events)


def placements():
    index = torch.distributed.get_rank()
    torch.cuda.set_device(f"cuda:{index}")
    host = torch.ones(2)
    placed = [host.cuda()]
    for where in (
        index,
        "cuda",
        f"cuda:{index}",
        torch.device("cuda", index),
        torch.device("cuda"),
    ):
        placed += [
            host.to(where),
            host.to(device=where, dtype=torch.half),
            host.cuda(where),
            host.new_zeros(1, device=where),
            torch.tensor([1], device=where),
            torch.randn(2, device=where, generator=torch.Generator(where)),
            torch.nn.Linear(1, 1).to(where).weight,
            torch.nn.Linear(1, 1).cuda(where).weight,
            torch.nn.Linear(1, 1, device=where).weight,
        ]
        with torch.device(where):
            placed.append(torch.empty(1))
    placed.append(torch.cuda.LongTensor([1]))
    return {str(tensor.device) for tensor in placed}


def test_every_spelling_lands_on_the_ranks_device():
    assert on_npu(placements, world=2) == [{"npu:0"}, {"npu:1"}]


def mixed_precision():
    weight = torch.ones(2, 2, device="cuda", requires_grad=True)
    with torch.autocast("cuda", dtype=torch.bfloat16):
        product = weight @ weight
    with torch.cuda.amp.autocast():
        half = weight @ weight
    scaler, optimizer = torch.cuda.amp.GradScaler(init_scale=8.0), torch.optim.SGD([weight], 1.0)
    scaler.scale(weight.sum()).backward()
    scaled = weight.grad[0, 0].item()
    scaler.step(optimizer)
    return product.dtype, half.dtype, scaled, weight.sum().item()


def test_autocast_and_the_scaler_stay_on():
    assert on_npu(mixed_precision) == [(torch.bfloat16, torch.float16, 8.0, 0.0)]


def probes():
    packages = ["flash_attn", "apex", "transformer_engine", "triton"]
    return {
        **{name: importlib.util.find_spec(name) is not None for name in packages},
        "available": torch.cuda.is_available(),
        "count": torch.cuda.device_count(),
        "version": torch.version.cuda,
        "nccl": torch.distributed.is_nccl_available(),
        "is_cuda": torch.ones(1, device="npu").is_cuda,
        "device": torch.device("cuda").type,
    }


def zeros_plus(x: torch.Tensor) -> torch.Tensor:
    return torch.zeros(2, device=x.device) + torch.ones_like(x).to(x.dtype) + x


def neighbours(folder):
    graphs = []
    compiled = torch.compile(
        zeros_plus, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True
    )
    scripted = torch.jit.script(zeros_plus)
    with torch.device("meta"):
        on_meta = torch.nn.Linear(2, 2).weight.device.type, torch.zeros(1).device.type
    return {
        "probes": probes(),
        "compiled": (compiled(torch.ones(2)).tolist(), len(graphs)),
        "scripted": (scripted(torch.ones(2)).tolist(), type(scripted).__name__),
        "meta": on_meta,
        "generator": isinstance(torch.default_generator, torch.Generator),
        "pickled": pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros,
        "loaded": str(torch.load(folder / "model.pt", map_location={"cuda:0": "cpu"})),
    }


def save_as_from_a_gpu(folder):
    torch.serialization.location_tag = lambda storage: "cuda:0"
    folder.mkdir()
    torch.save(torch.tensor([3.0]), folder / "model.pt")


def load_every_way(path):
    places = [None, "cuda", torch.device("cuda:0"), {"cuda:0": "cuda:0"}, "cpu"]
    return [torch.load(path, map_location=place).device.type for place in places]


def test_the_rest_of_the_process_is_unharmed(tmp_path):
    folder = tmp_path / "cuda_run"
    on_reference(save_as_from_a_gpu, folder, init=False)
    (ours,) = on_npu(neighbours, folder)
    assert [ours] == on_npu(neighbours, folder, env={"NPU_ADAPTER_DISABLE": "all"})
    assert ours["compiled"] == ([2.0, 2.0], 1)
    assert ours["scripted"][1] == "ScriptFunction"
    assert ours["loaded"] == "tensor([3.])"
    assert on_npu(load_every_way, folder / "model.pt") == [["npu"] * 4 + ["cpu"]]


def without_forwarding():
    from tests.support.gpt import Job, train

    untouched = torch.empty is torch._C._VariableFunctions.empty and "to" not in vars(torch.Tensor)
    return untouched, error_of(torch.ones(1).cuda), train(Job(steps=2))["losses"]


def test_off_torch_is_untouched_and_megatron_loses_nothing():
    untouched, error, losses = on_npu(without_forwarding, disable=["cuda_calls"])[0]
    assert untouched
    assert "CUDA" in error or "NVIDIA" in error
    assert losses[1] < losses[0]


def undo_and_apply():
    import npu_adapter

    def snapshot():
        return [dict(vars(owner)) for owner in (torch, torch.cuda, torch.Tensor)]

    patched = snapshot()
    npu_adapter.undo("cuda_calls")
    undone = torch.empty is npu_adapter.original("torch:empty") is torch._C._VariableFunctions.empty
    npu_adapter.apply("cuda_calls")
    return undone, snapshot() == patched


def test_undo_and_apply_are_exact():
    assert on_npu(undo_and_apply) == [(True, True)]


def not_forwarded():
    import npu_adapter

    takes_a_device = {
        schema.name.removeprefix("aten::").replace("fft_", "fft.")
        for schema in torch._C._jit_get_all_schemas()
        if re.fullmatch(r"aten::[a-z]\w+", schema.name)
        and any(argument.name == "device" and argument.kwarg_only for argument in schema.arguments)
    }
    paths = [f"Tensor.{name}" if hasattr(torch.Tensor, name) else name for name in takes_a_device]
    paths += [f"cuda.{name}" for name in dir(torch.npu) if re.fullmatch(r"[A-Z]\w+Tensor", name)]
    missed = [
        path
        for path in paths
        if pkgutil.resolve_name(f"torch:{path}") is npu_adapter.original(f"torch:{path}")
    ]
    made = [torch.fft.fftfreq(4, device="cuda"), torch.blackman_window(4, device="cuda")]
    made += [torch.ones(1).type(kind) for kind in ("torch.cuda.HalfTensor", torch.cuda.IntTensor)]
    pickles = pickle.loads(pickle.dumps(torch.fft.fftfreq)) is torch.fft.fftfreq
    return len(paths) > 40, missed, {tensor.device.type for tensor in made}, pickles


def test_every_factory_and_typed_tensor_of_torch_is_forwarded():
    assert on_npu(not_forwarded) == [(True, [], {"npu"}, True)]
