"""Under Megatron-FSDP a frozen parameter raises on 0.16 and 0.17, and with ``optim`` later too.

Retire it when Megatron-FSDP skips groups that have no gradients.
"""

import contextlib
from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around, swapped

_FSDP = "megatron.core.distributed.fsdp.src.megatron_fsdp"

PATCH = Patch(
    "megatron_fsdp_frozen",
    "Lets Megatron-FSDP train a model that has frozen parameters.",
    [
        Target(
            f"{_FSDP}.param_and_grad_buffer:ParamAndGradBuffer.reduce_scatter_gradients(self, ...)",
            around(f"{__name__}:reduce_trained_groups"),
        ),
        Target(
            f"{_FSDP}.megatron_fsdp:MegatronFSDP._register_fsdp_hooks(self, root_module)",
            around(f"{__name__}:skip_frozen"),
            until="0.17",
        ),
    ],
    since="0.16",
    fix=Fix(["#3287"], None),
)


def skip_frozen(original: Original, self: Any, root_module: Any) -> None:
    """A frozen parameter refuses the hook that Megatron puts on each."""
    with contextlib.ExitStack() as stack:
        for param in root_module.parameters():
            if not param.requires_grad:
                stack.enter_context(
                    swapped(param, register_post_accumulate_grad_hook=lambda _: None)
                )
        original(self, root_module)


def reduce_trained_groups(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    trained = [group for group in self.parameter_groups if group.main_grad_buffer is not None]
    with swapped(self, parameter_groups=trained):
        original(self, *args, **kwargs)
