"""On 0.12 the distributed optimizer sums its gradient norm over all ranks, although each of several
instances holds the whole gradient. The norm is too large by the root of their number.

Retire it with 0.12.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

PATCH = Patch(
    "optimizer_instances",
    "Counts only one instance of the distributed optimizer in the gradient norm.",
    [
        Target(
            "megatron.core.optimizer.distrib_optimizer:"
            "DistributedOptimizer.get_main_grads_for_grad_norm(self)",
            around(f"{__name__}:of_the_first_instance"),
        )
    ],
    until="0.12",
    fix=Fix([], "With --num-distributed-optimizer-instances, the gradient norm is too large."),
)


def of_the_first_instance(original: Original, self: Any) -> Any:
    return [] if self.distributed_optimizer_instance_id else original(self)
