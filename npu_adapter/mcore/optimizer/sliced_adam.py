"""An Adam that keeps the master weights itself, and its state in 16 bits or on the host.

The state is widened to fp32 on the NPU one slice at a time, and stepped by the fused kernel.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from npu_adapter.mcore.optimizer import staging
from npu_adapter.mcore.optimizer.atomic_load import refuse
from npu_adapter.mcore.optimizer.fused_adam import count_step, local, new_count, settings_of
from npu_adapter.mcore.optimizer.torch_state import MOMENTS
from npu_adapter.ops import half_state, optimizer_step

MASTER = "master_param"
DEFAULT_SLICES = 16
_SQUARES = "exp_avg_sq"


class SlicedAdam(torch.optim.AdamW):
    """Built by Megatron in place of TransformerEngine's FusedAdam.

    Its parameters are the model's own, and their gradients arrive in ``decoupled_grad``.

    Args:
        dtypes: How `MASTER` and each moment are stored. A master in int16 is the remainder of a
            bf16 weight. An fp32 weight is its own master.
    """

    def __init__(
        self,
        params: Any,
        *,
        dtypes: Mapping[str, torch.dtype],
        adam_w_mode: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(params, **settings)
        self._dtypes, self._decoupled_decay = dict(dtypes), adam_w_mode
        self._slices = DEFAULT_SLICES
        self._on_host = False

    def keep_on_host(self, slices: int) -> None:
        """At most one in `slices` of the state is on the NPU at once. Call it before any step."""
        self._slices, self._on_host = slices, True

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        work = [(g, p) for g in self.param_groups for p in g["params"] if _gradient(p) is not None]
        for _, param in work:
            self.initialize_state(param)
        count_on_device = functools.cache(optimizer_step.step_count)
        # A framework may have moved the state, so each tensor is asked where it is.
        sizes: dict[str, int] = {}
        for _, param in work:
            for name, tensor in self._stored(param).items():
                if tensor.is_cpu:
                    sizes[name] = max(sizes.get(name, 0), self._length * tensor.itemsize)
        with self._staging.in_use(sizes) if sizes else contextlib.nullcontext():
            for group, param in work:
                count = count_on_device(count_step(self.state[param]))
                for part in self._parts(param):
                    with self._on_device(param, part) as stored:
                        self._step_part(param, part, stored, count, settings_of(group))
        if self._on_host:
            self._move_new_state_to_right_device()
        return loss

    def _move_new_state_to_right_device(self) -> None:
        """verl and ms-swift call this to end their offload. Otherwise they move all to the NPU."""
        for param, state in self.state.items():
            for name in state.keys() & {MASTER, *MOMENTS}:
                if not self._on_host:
                    state[name] = state[name].to(param.device, non_blocking=True)
                elif not state[name].is_cpu:
                    state[name] = _pinned_like(param, state[name].dtype).copy_(state[name])

    def offload_scales(self) -> None:
        """Each returns to the NPU when it is next used."""
        for state in self.state.values():
            state.update({key: state[key].cpu() for key in state if key.endswith("_scales")})

    def _step_part(
        self,
        param: Tensor,
        part: slice,
        stored: Mapping[str, Tensor],
        count: Tensor,
        settings: dict[str, float],
    ) -> None:
        wide = {name: self._widen(param, name, part, tensor) for name, tensor in stored.items()}
        master = wide.get(MASTER, _flat(param)[part])
        gradient = _flat(_gradient(param))[part].float()
        if not self._decoupled_decay:
            gradient = gradient.add(master, alpha=settings["weight_decay"])
            settings = {**settings, "weight_decay": 0.0}
        optimizer_step.adamw([(master, gradient, *(wide[m] for m in MOMENTS))], count, **settings)
        if MASTER in stored and stored[MASTER].is_floating_point():
            _flat(param)[part].copy_(master)
        step = int(self.state[param]["step"])
        for name, tensor in stored.items():
            self._narrow(param, name, part, wide[name], tensor, step)

    # The state as a checkpoint holds it: all in fp32, as without this optimizer.

    @torch.no_grad()
    def wide_state(self, param: Tensor) -> dict[str, Tensor]:
        """Return copies on the host, with the master weight as "param"."""
        self.initialize_state(param)
        self._wait()
        result = {}
        for name in (MASTER, *MOMENTS):
            stored = self._stored(param).get(name, _flat(param))
            wide = torch.empty(stored.shape, dtype=torch.float32, device="cpu")
            for part in self._parts(param):
                piece = stored[part]
                if piece.dtype != torch.float32:
                    piece = self._widen(param, name, part, piece.to(param.device))
                wide[part].copy_(piece)
            result["param" if name == MASTER else name] = wide
        return result

    @torch.no_grad()
    def set_wide(self, param: Tensor, name: str, values: Tensor) -> None:
        self.initialize_state(param)
        self._wait()
        stored = self._stored(param).get(name, _flat(param))
        for part in self._parts(param):
            if stored.dtype == torch.float32:
                stored[part].copy_(values[part])
                continue
            piece = torch.empty(stored[part].shape, dtype=stored.dtype, device=param.device)
            wide = values[part].to(param.device, torch.float32, copy=True)
            self._narrow(param, name, part, wide, piece)
            stored[part].copy_(piece)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Megatron-FSDP's way to load. torch casts each state to the dtype of its parameter."""
        if any(MASTER in state or self._on_host for state in state_dict["state"].values()):
            raise refuse("this Adam loads only through Megatron's distributed optimizer")
        super().load_state_dict(state_dict)
        for state in self.state.values():
            state.update({m: state[m].to(self._dtypes[m]) for m in MOMENTS if m in state})

    def initialize_state(self, param: Tensor) -> None:
        state = self.state[param]
        if "step" in state:
            return
        state["step"] = new_count()
        for name in MOMENTS if param.dtype == torch.float32 else (MASTER, *MOMENTS):
            dtype = self._dtypes[name]
            if dtype == torch.int16 and param.dtype != torch.bfloat16:
                dtype = torch.float32
            if self._on_host:
                state[name] = _pinned_like(param, dtype).zero_()
            else:
                state[name] = torch.zeros_like(param, dtype=dtype)
            if dtype == torch.float16:
                count = -(-local(param).numel() // half_state.BLOCK)
                state[f"{name}_scales"] = torch.ones(count, dtype=torch.float32, device="npu")
        if MASTER in state and state[MASTER].is_floating_point():
            self.set_wide(param, MASTER, _flat(param))

    # Slices.

    @functools.cached_property
    def _length(self) -> int:
        """Asked only after the distributed optimizer has put its shards into the groups."""
        total = sum(local(p).numel() for group in self.param_groups for p in group["params"])
        blocks = total // (self._slices * staging.DEPTH * half_state.BLOCK)
        return min(max(blocks, 1) * half_state.BLOCK, optimizer_step.LONGEST_PIECE)

    def _parts(self, param: Tensor) -> list[slice]:
        return [slice(i, i + self._length) for i in range(0, local(param).numel(), self._length)]

    def _stored(self, param: Tensor) -> dict[str, Tensor]:
        state = self.state[param]
        return {name: _flat(state[name]) for name in (MASTER, *MOMENTS) if name in state}

    @functools.cached_property
    def _staging(self) -> staging.Staging:
        return staging.Staging()

    def _wait(self) -> None:
        if "_staging" in vars(self):
            self._staging.wait()

    @contextlib.contextmanager
    def _on_device(self, param: Tensor, part: slice) -> Iterator[dict[str, Tensor]]:
        pieces = {name: tensor[part] for name, tensor in self._stored(param).items()}
        away = {name: piece for name, piece in pieces.items() if piece.is_cpu}
        if not away:
            yield pieces
            return
        with self._staging.on_device(away) as copies:
            yield {**pieces, **copies}

    def _scales(self, param: Tensor, name: str, part: slice) -> Tensor | None:
        state, key, size = self.state[param], f"{name}_scales", half_state.BLOCK
        if key not in state:
            return None
        if state[key].is_cpu:
            state[key] = state[key].to("npu")
        return state[key][part.start // size : part.stop // size]

    def _widen(self, param: Tensor, name: str, part: slice, stored: Tensor) -> Tensor:
        if stored.dtype == torch.int16:
            return half_state.join(_flat(param)[part], stored)
        return half_state.widen(stored, self._scales(param, name, part), unsigned=name == _SQUARES)

    def _narrow(
        self,
        param: Tensor,
        name: str,
        part: slice,
        wide: Tensor,
        stored: Tensor,
        step: int | None = None,
    ) -> None:
        if stored.dtype == torch.int16:
            half_state.split(wide, _flat(param)[part], stored)
        else:
            scales = self._scales(param, name, part)
            half_state.narrow(wide, stored, scales, unsigned=name == _SQUARES, step=step)


def _gradient(param: Tensor) -> Any:
    gradient = getattr(param, "decoupled_grad", None)
    return param.grad if gradient is None and param.is_leaf else gradient


def _pinned_like(param: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty(param.shape, dtype=dtype, device="cpu", pin_memory=True)


def _flat(tensor: Tensor) -> Tensor:
    return local(tensor).detach().view(-1)
