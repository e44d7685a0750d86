"""The user's script is compiled before it imports the adapter, so it cannot be translated. Its
CUDA requests, which would fail on an Ascend host, are forwarded. Its questions are not:
``torch.cuda.is_available()`` and ``Tensor.is_cuda`` stay false, for every library in the process.

Code that is NPU-aware itself can turn this off, and loses nothing inside Megatron.
"""

from npu_adapter.patching.patch import Patch, Target
from npu_adapter.patching.wrap import deferred

_FUNCTIONS = """
    set_device current_device synchronize get_device_name get_device_properties is_bf16_supported
    stream set_stream current_stream default_stream
    manual_seed manual_seed_all seed seed_all initial_seed
    get_rng_state set_rng_state get_rng_state_all set_rng_state_all
    empty_cache mem_get_info memory_stats memory_summary memory_allocated max_memory_allocated
    memory_reserved max_memory_reserved reset_peak_memory_stats reset_max_memory_allocated
    nvtx.range_push nvtx.range_pop nvtx.mark
"""
_CLASSES = "Stream Event device"
_TENSOR_TYPES = "Float Half BFloat16 Long Int Byte Bool"
_FACTORIES = """
    tensor as_tensor asarray scalar_tensor empty empty_strided zeros ones full eye
    arange linspace logspace rand randn randint randperm normal tril_indices triu_indices
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like
    hann_window hamming_window
"""
_TENSOR_FACTORIES = "new_tensor new_empty new_empty_strided new_zeros new_ones new_full"
_TAKE_A_DEVICE = (
    "torch.amp:autocast.__init__",
    "torch.amp:GradScaler.__init__",
    "torch.amp:custom_fwd",
    "torch.amp:custom_bwd",
    "torch.serialization:default_restore_location",
    "torch.utils._device:DeviceContext.__init__",
    "torch.distributed.device_mesh:DeviceMesh.__init__",
    "torch.distributed.device_mesh:init_device_mesh",
)


_factory = deferred("npu_adapter.forwarding.devices:torch_factory")
_method = deferred("npu_adapter.forwarding.devices:with_npu_device")
_arguments = deferred("npu_adapter.forwarding.devices:with_npu_arguments")


def _on_torch_npu(name: str) -> Target:
    counterpart = deferred("npu_adapter.forwarding.devices:on_torch_npu")
    return Target(f"torch.cuda:{name}", lambda original: counterpart(name))


PATCH = Patch(
    "cuda_calls",
    "Forwards a script's own CUDA requests, such as set_device and .cuda(), to the NPU.",
    [
        *map(_on_torch_npu, [*_FUNCTIONS.split(), *_CLASSES.split()]),
        *(_on_torch_npu(f"{name}Tensor") for name in _TENSOR_TYPES.split()),
        *(Target(f"torch:{name}", _factory) for name in _FACTORIES.split()),
        *(Target(f"torch:Tensor.{name}", _method) for name in _TENSOR_FACTORIES.split()),
        *(Target(path, _arguments) for path in _TAKE_A_DEVICE),
        Target("torch:Tensor.to", deferred("npu_adapter.forwarding.devices:tensor_to")),
        Target("torch:Tensor.cuda", deferred("npu_adapter.forwarding.devices:tensor_cuda")),
        Target(
            "torch:Generator", deferred("npu_adapter.forwarding.devices:class_with_npu_arguments")
        ),
    ],
)
