"""``--override-opt-param-scheduler`` keeps the checkpoint's learning rate, which each parameter
group holds too. From 0.20 ``pretrain()`` puts that right, but the scheduler does not.

Retire it when the scheduler's override reaches the groups.
"""

from typing import Any

from npu_adapter.patching import Fix, Original, Patch, Target, around

_SCHEDULER = "megatron.core.optimizer_param_scheduler:OptimizerParamScheduler"
_BOUNDS = ("max_lr", "min_lr", "start_wd", "end_wd")

PATCH = Patch(
    "scheduler_override",
    "Lets a resumed job override its learning rate.",
    [
        Target(
            f"{_SCHEDULER}.__init__(self, optimizer, ...)", around(f"{__name__}:init_scheduler")
        ),
        Target(
            f"{_SCHEDULER}.load_state_dict(self, state_dict)", around(f"{__name__}:load_scheduler")
        ),
    ],
    feature=[f"{__name__}:load_scheduler"],
    fix=Fix(
        ["#3720"],
        "--override-opt-param-scheduler keeps the checkpoint's learning rate, except in "
        "`pretrain()` from 0.20.",
    ),
)


def init_scheduler(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if self.override_opt_param_scheduler:
        groups = self.optimizer.param_groups
        self._given_bounds = [{key: g[key] for key in _BOUNDS if key in g} for g in groups]


def load_scheduler(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """The groups' own bounds outrank the scheduler's, and have just come from the checkpoint."""
    if hasattr(self, "_given_bounds"):
        for group, bounds in zip(self.optimizer.param_groups, self._given_bounds, strict=False):
            for key in _BOUNDS:
                group.pop(key, None)
            group.update(bounds)
    original(self, *args, **kwargs)
