"""Lets stock Megatron run on the CPU and Gloo, as the reference where there is no GPU.

It shares no code with the adapter, and changes no arithmetic: "cuda" just means the CPU.
"""

import builtins
import collections
import contextlib
import functools
import linecache
import logging
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist

CPU = torch.device("cpu")
FACTORIES = "tensor as_tensor empty zeros ones full arange eye rand randn randint"
LIKE = "empty_like zeros_like ones_like full_like rand_like randn_like"


class Idle(contextlib.nullcontext):
    """A stream or an event on which nothing is ever outstanding."""

    def __init__(self, *args, **kwargs):
        super().__init__()

    def __getattr__(self, name):
        return lambda *args, **kwargs: Idle()


def on_cpu(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).split(":")[0] == "cuda"
    return CPU if is_cuda else value


def with_cpu_arguments(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        kwargs.pop("pin_memory", None)
        return function(*map(on_cpu, args), **{k: on_cpu(v) for k, v in kwargs.items()})

    return call


def called_by_megatron():
    return sys._getframe(2).f_globals["__name__"].startswith("megatron.")


def source_line(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def current_device():
    """Megatron mostly uses the index as a device, but also builds a CUDA device from it."""
    return 0 if 'torch.device("cuda",' in source_line(sys._getframe(1)).replace("'", '"') else CPU


def install():
    torch.utils._device._device_constructors()
    for name in f"{FACTORIES} {LIKE}".split():
        setattr(torch, name, with_cpu_arguments(getattr(torch, name)))
    torch.compile = lambda model=None, **options: model or torch.compile
    install_tensor_methods()
    install_cuda_module()
    install_gloo()
    install_triton()
    # With one generator for both, Megatron would warn that the CPU's has changed.
    logging.getLogger("megatron.core.tensor_parallel.random").setLevel(logging.ERROR)


def install_tensor_methods():
    plain_type = torch.Tensor.type

    def cuda_type(self, *args, **kwargs):
        result = plain_type(self, *args, **kwargs)
        is_name = isinstance(result, str) and called_by_megatron()
        return result.replace("torch.", "torch.cuda.") if is_name else result

    torch.Tensor.type = cuda_type
    torch.Tensor.to = with_cpu_arguments(torch.Tensor.to)
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda self, *args, **kwargs: self


def install_cuda_module():
    cuda = torch.cuda
    cuda.is_available = lambda: called_by_megatron()
    cuda.device_count = lambda: int(called_by_megatron())
    cuda.get_device_properties = lambda device=None: SimpleNamespace(name="CPU", major=8, minor=0)
    cuda.memory_stats = lambda device=None: collections.defaultdict(int)
    cuda.current_device = current_device
    cuda.is_current_stream_capturing = lambda: False
    cuda.get_rng_state = cuda.random.get_rng_state = lambda device=None: torch.get_rng_state()
    cuda.set_rng_state = lambda state, device=None: torch.set_rng_state(state)
    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.default_generators = collections.defaultdict(lambda: torch.default_generator)
    cuda._lazy_call = lambda callback, **options: callback() if called_by_megatron() else None
    for name in ["Stream", "Event", "stream", "current_stream", "default_stream", "device"]:
        setattr(cuda, name, Idle)
    for name in ["set_device", "synchronize", "_lazy_init"]:
        setattr(cuda, name, lambda *args, **kwargs: None)
    cuda.nvtx.range_push = cuda.nvtx.range_pop = lambda *args: None


def install_gloo():
    def with_gloo(function):
        def create(*args, **kwargs):
            args = ["gloo" if value == "nccl" else value for value in args]
            if kwargs.get("backend") == "nccl":
                kwargs["backend"] = "gloo"
            return function(*args, **kwargs)

        return create

    dist.init_process_group = with_gloo(dist.init_process_group)
    dist.new_group = with_gloo(dist.new_group)


def install_triton():
    """From 0.18 Megatron cannot be imported without Triton. Only imports that must succeed, which
    are those at the left margin, get a mock; the others find none."""
    plain_import = builtins.__import__
    mock = MagicMock(__version__="0.0.0")

    def import_(name, globals=None, locals=None, fromlist=(), level=0):
        importer = (globals or {}).get("__name__") or ""
        if level or name.partition(".")[0] != "triton" or not importer.startswith("megatron."):
            return plain_import(name, globals, locals, fromlist, level)
        if source_line(sys._getframe(1)).startswith(" "):
            raise ModuleNotFoundError(name, name=name)
        return mock

    builtins.__import__ = import_
