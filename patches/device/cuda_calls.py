"""The user's script is compiled before it imports the adapter, so it cannot be translated. Its
CUDA calls, which would fail on an Ascend host, are forwarded. Queries such as
``torch.cuda.is_available()`` report the NPU to that script alone, and stay false for libraries.

Code that is NPU-aware itself can turn this off, and loses nothing inside Megatron.
"""

from npu_adapter.patching import Family, Patch, Target, deferred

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

_on_torch_npu = deferred("npu_adapter.forwarding.devices:on_torch_npu")
_factory = deferred("npu_adapter.forwarding.devices:torch_factory")
_method = deferred("npu_adapter.forwarding.devices:with_npu_device")
_arguments = deferred("npu_adapter.forwarding.devices:with_npu_arguments")

PATCH = Patch(
    "cuda_calls",
    "Forwards a script's own CUDA calls, such as set_device and .cuda(), to the NPU.",
    [
        Family(
            "torch.cuda:requests",
            lambda path: lambda original: _on_torch_npu(path),
            paths="npu_adapter.forwarding.devices:cuda_requests",
        ),
        Family(
            "torch:factories",
            lambda path: _factory,
            paths="npu_adapter.forwarding.devices:factories",
        ),
        Family(
            "torch:Tensor.factories",
            lambda path: _method,
            paths="npu_adapter.forwarding.devices:tensor_factories",
        ),
        Family(
            "torch:queries",
            lambda path: deferred("npu_adapter.forwarding.main_script:answered"),
            paths="npu_adapter.forwarding.main_script:queries",
        ),
        *(Target(path, _arguments) for path in _TAKE_A_DEVICE),
        Target("torch:Tensor.to", deferred("npu_adapter.forwarding.devices:tensor_to")),
        Target("torch:Tensor.type", deferred("npu_adapter.forwarding.devices:tensor_type")),
        Target("torch:Tensor.cuda", deferred("npu_adapter.forwarding.devices:tensor_cuda")),
        Target(
            "torch:Generator", deferred("npu_adapter.forwarding.devices:class_with_npu_arguments")
        ),
    ],
)
