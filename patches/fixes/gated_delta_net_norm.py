"""Each rank applies a gated delta net's one output norm to its own heads, so its gradient is a
partial sum. Megatron completes it only under sequence parallelism.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_norm = around(f"{__name__}:apply_gated_norm")

PATCH = Patch(
    "gated_delta_net_norm",
    "Sums the gradient of a gated delta net's output norm over the ranks.",
    [
        Target("<apply_gated_norm>", _norm),
        Target("<GatedDeltaNet>._apply_gated_norm", _norm, since="0.20"),
    ],
    until="0.20",
    fix=Fix([], "Under TP without sequence parallelism, the ranks' output norms drift apart."),
)


def apply_gated_norm(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    import torch
    from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

    from npu_adapter.torch_compat import parameters_replaced

    group = self.pg_collection.tp
    # With sequence parallelism, Megatron sums the gradients of every norm. The config cannot tell:
    # under ms-swift the layer runs on a copy that has it off.
    if group.size() == 1 or self.sp_size > 1 or not torch.is_grad_enabled():
        return original(self, *args, **kwargs)
    summed = {
        name: copy_to_tensor_model_parallel_region(parameter, group=group)
        for name, parameter in self.out_norm.named_parameters()
    }
    with parameters_replaced(self.out_norm, summed):
        return original(self, *args, **kwargs)
