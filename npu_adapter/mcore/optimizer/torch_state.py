"""The state of torch's own optimizers, which Megatron falls back on without TE and Apex.

Megatron's checkpoints are shaped after FusedAdam, which counts steps per group. Torch's Adam keeps
a tensor for each parameter, and creates it only with the first step.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from npu_adapter.mcore.optimizer.atomic_load import refuse
from npu_adapter.mcore.optimizer.groups import Group

MOMENTS = ("exp_avg", "exp_avg_sq")
REMAINDERS = "it holds TransformerEngine's 16-bit remainders in place of master weights"


def is_offloading(optimizer: Any) -> bool:
    """Whether it is Megatron's HybridDeviceOptimizer, which steps through several others."""
    return hasattr(optimizer, "sub_optimizers")


def _parts(optimizer: Any) -> list[Any]:
    return optimizer.sub_optimizers if is_offloading(optimizer) else [optimizer]


def is_adam(optimizer: Any) -> bool:
    return all(isinstance(p, torch.optim.Adam | torch.optim.AdamW) for p in _parts(optimizer))


def is_sgd(optimizer: Any) -> bool:
    return all(isinstance(part, torch.optim.SGD) for part in _parts(optimizer))


def _slots(optimizer: Any) -> Iterator[tuple[Group, torch.Tensor, dict[str, Any]]]:
    for part in _parts(optimizer):
        for group in part.param_groups:
            for param in group["params"]:
                yield group, param, part.state[param]


def _step_tensor(step: int, group: Group, param: torch.Tensor) -> torch.Tensor:
    on_device = group.get("fused") or group.get("capturable")
    return torch.tensor(step, dtype=torch.float32, device=param.device if on_device else "cpu")


def allocate(optimizer: Any) -> None:
    """Create the state that the first step would create, without touching weights or generators."""
    from npu_adapter.mcore.optimizer.sliced_adam import SlicedAdam

    adam = is_adam(optimizer)
    for group, param, state in _slots(optimizer):
        if isinstance(optimizer, SlicedAdam):
            optimizer.initialize_state(param)
        if adam:
            names = [*MOMENTS, "max_exp_avg_sq"] if group.get("amsgrad") else list(MOMENTS)
            if "step" not in state:
                state["step"] = _step_tensor(0, group, param)
        else:
            names = ["momentum_buffer"] if group["momentum"] and not group["dampening"] else []
        for name in names:
            if state.get(name) is None:
                state[name] = torch.zeros_like(param)
    if is_offloading(optimizer):
        optimizer._sync_sub_optimizers_state_to_hdo()


def set_step(optimizer: Any, step: int) -> None:
    """Give each parameter a counter of its own: Adam adds 1 to every one."""
    for group, param, state in _slots(optimizer):
        state["step"] = _step_tensor(step, group, param)


def as_step(value: Any) -> int:
    try:
        if float(value) >= 0 and float(value).is_integer():
            return int(value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise refuse(f"its step count is {value!r}")


def step_of_groups(groups: Sequence[Group]) -> int:
    """FusedAdam counts only in groups that have parameters on the saving rank."""
    steps = [as_step(group["step"]) for group in groups if group.get("step") is not None]
    if not steps and any("betas" in group for group in groups):
        raise refuse(
            "it holds no step count for Adam's bias correction, and the checkpoint no 'iteration' "
            "to take it from. Set 'step' in its parameter groups"
        )
    return max(steps, default=0)


def saved_step(inner: dict[str, Any]) -> int:
    """The step count of a sharded state."""
    step = inner.get("state", {}).get("common_step")
    return step_of_groups(inner["param_groups"]) if step is None else as_step(step)


def place_offloaded_state(optimizer: Any) -> None:
    """Move state to where its parameter is. Upstream asks for the optimizer's class instead,
    which without TE is the same on both sides."""
    for group, param, state in _slots(optimizer):
        for name, value in state.items():
            if name == "step":
                state[name] = _step_tensor(int(value), group, param)
            elif isinstance(value, torch.Tensor):
                state[name] = value.to(param.device)


def adopt_master_weights(optimizer: Any) -> None:
    """Copy loaded master weights into those that are stepped, also for fp32 parameters."""
    for param, state in optimizer.state.items():
        stepped = optimizer.param_to_inner_param[param]
        if state.get("master_param", stepped) is not stepped:
            stepped.detach().copy_(state["master_param"])
            state["master_param"] = stepped


def model_parameters(optimizer: Any) -> list[list[torch.Tensor]]:
    """Those of each group, where the group itself may hold their master weights."""
    masters = getattr(optimizer, "fp32_from_float16_groups", [])
    in_model = {
        master: param
        for group in zip(masters, getattr(optimizer, "float16_groups", []), strict=True)
        for master, param in zip(*group, strict=True)
    }
    return [[in_model.get(p, p) for p in g["params"]] for g in optimizer.optimizer.param_groups]
