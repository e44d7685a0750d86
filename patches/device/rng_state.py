"""Megatron's RNG tracker and activation recomputation swap the device generator's state through
CUDA's private functions. torch_npu's differ: its generators appear late, -1 means the last
device, and a bad state fails long after the call.

Retire it when Megatron reaches generators through ``torch.accelerator``.
"""

from npu_adapter.patching import Patch, Target, instead

# Module, and the first release that has it.
_MODULES = {
    "megatron.core.tensor_parallel.random": None,
    "megatron.core.distributed.fsdp.src.megatron_fsdp.utils": "0.14",
}
_FUNCTIONS = {
    "_get_cuda_rng_state(device, clone, graph_safe)": "npu_adapter.forwarding.rng:get_state",
    "_set_cuda_rng_state(new_state, device, graph_safe)": "npu_adapter.forwarding.rng:set_state",
}

PATCH = Patch(
    "rng_state",
    "Gets and sets the NPU generator's state for the RNG tracker and for recomputation.",
    [
        Target(f"{module}:{function}", instead(ours), since=since)
        for function, ours in _FUNCTIONS.items()
        for module, since in _MODULES.items()
    ],
)
