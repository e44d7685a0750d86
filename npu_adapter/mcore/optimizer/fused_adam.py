"""torch's AdamW, stepped by the NPU's fused kernel."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from npu_adapter.mcore.optimizer.groups import Group
from npu_adapter.mcore.optimizer.torch_state import MOMENTS
from npu_adapter.ops import optimizer_step
from npu_adapter.ops.fallback import falls_back, why_not_kernel_input
from npu_adapter.patching.in_call import Original

# With any of these, a group asks for one of torch's own implementations.
_TORCH_SWITCHES = ("amsgrad", "maximize", "capturable", "differentiable", "fused", "foreach")


class FusedAdamW(torch.optim.AdamW):
    """Its groups and state are those of torch's default AdamW, and so are its checkpoints.

    torch's ``fused=True`` would show in the saved groups, and keep a step count for each parameter
    on the device, which a save reads with one sync each.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        if falls_back("_fused_adamw_", self._why_not_fused()):
            plain: Any = torch.optim.AdamW.step
            # The step hooks have run already.
            return (plain.__wrapped__ if hasattr(plain, "hooked") else plain)(self, closure)
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            by_count = defaultdict(list)
            for param in group["params"]:
                if param.grad is not None:
                    self.initialize_state(param)
                    state = self.state[param]
                    row = [local(t) for t in (param, param.grad, *(state[m] for m in MOMENTS))]
                    by_count[count_step(state)].append(row)
            for count, rows in by_count.items():
                optimizer_step.adamw(rows, optimizer_step.step_count(count), **settings_of(group))
        return loss

    def initialize_state(self, param: Tensor) -> None:
        state = self.state[param]
        if "step" not in state:
            state["step"] = new_count()
        for name in MOMENTS:
            if name not in state:
                state[name] = torch.zeros_like(param)

    def _why_not_fused(self) -> str | None:
        for group in self.param_groups:
            if asked := [name for name in _TORCH_SWITCHES if group.get(name)]:
                return f"a parameter group sets {asked[0]}"
            for param in (param for param in group["params"] if param.grad is not None):
                if param.grad.is_sparse or _layout(param.grad) != _layout(param):
                    return "a gradient differs from its parameter in dtype or layout"
                if reason := why_not_kernel_input(param):
                    return reason
        return None


def new_count() -> Tensor:
    return torch.zeros((), dtype=torch.float32, device="cpu")


def count_step(state: dict[str, Any]) -> int:
    """Loaded counts may share one tensor, or lie on the device, so each gets a new one."""
    count = int(state["step"]) + 1
    state["step"] = new_count() + count
    return count


def settings_of(group: Group) -> dict[str, float]:
    beta1, beta2 = group["betas"]
    numbers = {name: group[name] for name in ("lr", "weight_decay", "eps")}
    return {name: float(n) for name, n in {**numbers, "beta1": beta1, "beta2": beta2}.items()}


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, getattr(tensor, "placements", None)


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def with_fused_adam(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Only the AdamW that Megatron builds itself is changed."""
    built = original(*args, **kwargs)
    inner = built[0] if isinstance(built, tuple) else getattr(built, "optimizer", None)
    if type(inner) is torch.optim.AdamW:
        inner.__class__ = FusedAdamW
        inner.__setstate__({})  # As after unpickling: torch puts its hooks around the new step.
    return built
