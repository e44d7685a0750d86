"""Follows a job's forward passes and optimizer steps, in each of its ranks.

It uses torch's hooks and no patch, so it is the same on a GPU host, where the adapter is idle.
"""

from __future__ import annotations

import functools
import itertools
import secrets
import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from npu_adapter.comparing import ends, micro_batches, options, saves
from npu_adapter.comparing.files import Record, Writer
from npu_adapter.comparing.micro_batches import Layout, MicroBatch
from npu_adapter.comparing.replay import Replay, can_reroute
from npu_adapter.comparing.start import Request
from npu_adapter.comparing.taps import Tape, Taps
from npu_adapter.errors import AdapterError
from npu_adapter.patching import import_hook, passed
from npu_adapter.torch_compat import default_store

#: The layers' inputs and gradients of all ranks, unless the first document alone needs more.
MOST_BYTES = 2.5e9
MOST_TOKENS = 16384
#: Under fp16, steps are skipped until the loss scale has come down from 2**32.
_MOST_SKIPPED = 40
_DROPOUTS = "hidden_dropout", "attention_dropout", "moe_input_jitter_eps"
_OF_A_FULL_STEP = " input", " gradient", " backward"
_recordings = itertools.count()


class Chunk:
    """A language model, or the part of it that one stage or virtual stage holds."""

    def __init__(self) -> None:
        self.taps: Taps | None = None
        self.entries: dict[str, Any] | None = None


class Recorder:
    def __init__(self, request: Request) -> None:
        self._request, self._name = request, f"npu_adapter/record/{next(_recordings)}"
        self._against = Record(request.against, verify=False) if request.against else None
        self._chunks: WeakKeyDictionary[nn.Module, Chunk] = WeakKeyDictionary()
        #: A model that holds a language model, as one with a vision encoder does.
        self._owners: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()
        self._wrapped: list[tuple[Any, str, Any]] = []
        self._writer: Writer | None = None
        self._about: dict[str, Any] = {}
        self._step = self._skipped = 0
        self._in_model = self._in_optimizer = False
        self._start_step()
        self._handles = [
            nn.modules.module.register_module_module_registration_hook(self._notice),
            register_optimizer_step_pre_hook(self._before_torchs_step),
            register_optimizer_step_post_hook(self._after_torchs_step),
        ]

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        for owner, name, original in self._wrapped:
            setattr(owner, name, original)

    def _start_step(self) -> None:
        self.tape: Tape | None = None
        self._passes: dict[nn.Module, int] = {}
        self._tokens_seen: dict[nn.Module, int] = {}
        self._snapshot: Any = None

    @property
    def _is_done(self) -> bool:
        if self._against and self._step >= self._against.steps:
            return True
        return self._step - self._skipped >= self._request.steps or self._skipped >= _MOST_SKIPPED

    # Finding the models and optimizers

    def _notice(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if _is_a(parent, "LanguageModule") and parent not in self._chunks:
            self._chunks[parent] = Chunk()
            self._wrap(type(parent), "forward", self._forward)
        if child is None:
            return
        if child in self._chunks and _is_a(parent, "MegatronModule") and name != "module":
            self._owners[child] = parent
        if name == "module" and any(w in type(parent).__name__ for w in ("FSDP", "FullySharded")):
            # Once FSDP has cut the parameters, the model no longer knows their places.
            for model in filter(self._chunks.__contains__, child.modules()):
                self._entries(model)

    def _wrap(self, owner: Any, name: str, logic: Callable[..., Any]) -> None:
        original = getattr(owner, name)
        if getattr(original, "recorder", None) is self:
            return

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return logic(original, *args, **kwargs)

        vars(wrapper)["recorder"] = self
        self._wrapped.append((owner, name, original))
        setattr(owner, name, wrapper)

    def _wrap_optimizers(self) -> None:
        from megatron.core.optimizer.optimizer import MegatronOptimizer

        classes = [MegatronOptimizer]
        for each in classes:
            classes += each.__subclasses__()
            self._wrap(each, "step", self._megatrons_step)

    def _guard_saves(self) -> None:
        for guard in saves.guards(_say, self._stop):
            self._wrap(*guard)

    def _entries(self, model: nn.Module) -> dict[str, Any]:
        from npu_adapter.comparing.parameters import entries_of

        chunk = self._chunks[model]
        if chunk.entries is None:
            chunk.entries = entries_of(self._owners.get(model, model))
        return chunk.entries

    # The passes

    def _forward(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_model or model not in self._chunks:
            return original(model, *args, **kwargs)
        if self._chunks[model].taps is None:
            self._chunks[model].taps = Taps(model, self)
            self._wrap_optimizers()
            self._guard_saves()
            if _turn_dropout_off(self._owners.get(model, model)):
                _say("dropout is off, since no two kinds of device draw the same masks")
        batch = None
        if torch.is_grad_enabled() and not self._is_done:
            given = passed(original, (model, *args), kwargs)
            batch = self._begin(model, given)
        if tape := self.tape:
            tape.batch, tape.is_forward = batch, True
        self._in_model = True
        try:
            output = original(model, *args, **kwargs)
        finally:
            self._in_model = False
            if tape:
                tape.batch, tape.is_forward = None, False
        if tape and batch:
            ends.watch_output(tape, batch, model, output, given.get("labels") is not None)
        return output

    def _begin(self, model: Any, given: dict[str, Any]) -> MicroBatch:
        layout, config = Layout.of_this_rank(), model.config
        if self.tape is None:
            replay = Replay(self._against.step(self._step)) if self._against else None
            self.tape = Tape(replay, keeps_inputs=not replay and self._step == self._skipped)
            self.tape.unit = _unit(model, layout)
        number = self._passes.get(model, 0)
        self._passes[model] = number + 1
        if sum(bool(each.pre_process) for each in self._passes) > 1:
            raise AdapterError(
                "record follows one model, and this step runs two with gradients. Run a teacher "
                "or a reference model under torch.no_grad()."
            )
        share = micro_batches.share_of(given, number, layout, config) if model.pre_process else None
        key = f"{self._name}/{self._step}/{number}"
        shares = micro_batches.exchange(default_store(), key, share, layout)
        batch = MicroBatch(number, layout, shares)
        if self.tape.against:
            self.tape.against.recognise(batch)
        else:
            self._choose(batch, model)
        ends.keep_arguments(self.tape, batch, model, given)
        return batch

    def _choose(self, batch: MicroBatch, model: Any) -> None:
        """Watch the first documents of each replica. Every stage comes to the same choice."""
        config, dp = model.config, batch.layout.dp
        size = 4 if config.fp32_residual_connection else config.params_dtype.itemsize
        room = min(
            MOST_BYTES / (2 * (config.num_layers + 1) * config.hidden_size * size), MOST_TOKENS
        )
        before = self._tokens_seen.get(model, 0)
        for document in batch.documents:
            length = document.stop - document.start
            is_first = not (before or dp.rank)
            batch.watched[document] = is_first or before * dp.size + (dp.rank + 1) * length <= room
            before += length
        self._tokens_seen[model] = before

    # The optimizer's step

    def _megatrons_step(self, original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_optimizer:
            return original(optimizer, *args, **kwargs)
        self._before_step(optimizer)
        self._in_optimizer = True
        try:
            result = original(optimizer, *args, **kwargs)
        finally:
            self._in_optimizer = False
        self._after_step(optimizer, *result[:2])
        return result

    def _before_torchs_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._in_optimizer and self._snapshot is None:
            self._before_step(optimizer)

    def _after_torchs_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self._in_optimizer:
            self._after_step(optimizer, True, None)

    def _before_step(self, optimizer: Any) -> None:
        """The job ends here and not after its last recorded step, so that it can log that one."""
        if self._is_done:
            self._stop()
        if self.tape:
            from npu_adapter.comparing.parameters import Snapshot

            chunks = [(self._owners.get(m, m), self._entries(m)) for m in self._passes]
            self._snapshot = Snapshot(chunks, optimizer)

    def _stop(self) -> None:
        _say(f"{self._step} steps are in {self._request.out}. The job stops here")
        dist.barrier()
        raise SystemExit(0)

    def _after_step(self, optimizer: Any, succeeded: Any, norm: Any) -> None:
        tape, snapshot = self.tape, self._snapshot
        if not (tape and snapshot):
            return
        if self._writer is None:
            self._writer = Writer(self._request.out, dist.get_rank())
            self._about = self._describe(next(iter(self._passes)), optimizer)
        facts = {
            "skipped": not succeeded,
            "gradient_norm": float(norm) if norm else None,
            "lr": snapshot.lr,
            "unit": tape.unit,
            "has_inputs": tape.keeps_inputs and bool(succeeded),
            "reroutes": all(can_reroute(model.config) for model in self._passes),
            "blocks": sorted(tape.blocks),
            "dtypes": sorted(tape.dtypes),
            "widths": tape.widths,
            "left_out": snapshot.left_out,
            **snapshot.pieces,
        }
        fields = tape.fields()
        if not succeeded:
            fields = {n: f for n, f in fields.items() if not n.endswith(_OF_A_FULL_STEP)}
        self._writer.add_step(self._about, facts, fields | (snapshot.finish() if succeeded else {}))
        self._step, self._skipped = self._step + 1, self._skipped + (not succeeded)
        self._start_step()

    def _describe(self, model: Any, optimizer: Any) -> dict[str, Any]:
        from megatron.core import package_info

        registry = import_hook.installed_registry()
        job = default_store().compare_set(f"{self._name}/job", "", secrets.token_hex(16))
        return {
            "job": bytes(job).decode(),
            "against": self._against and self._against.about["job"],
            "world": dist.get_world_size(),
            "device": next(model.parameters()).device.type,
            "is_emulated": "npu_adapter.emulator.install" in sys.modules,
            "versions": {"torch": str(torch.__version__), "megatron": package_info.__version__},
            "layout": {name: axis.size for name, axis in Layout.of_this_rank()._asdict().items()},
            "patches": [p.name for p in registry.status() if p.state == "applied"]
            if registry
            else [],
            "settings": options.of_job(model, optimizer),
        }


def _is_a(module: nn.Module, name: str) -> bool:
    """By name, since Megatron is only half imported when the recorder starts."""
    return any(c.__name__ == name and "megatron" in c.__module__ for c in type(module).__mro__)


def _say(text: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"[npu_adapter] record: {text}.", file=sys.stderr, flush=True)


def _turn_dropout_off(model: nn.Module) -> bool:
    was_on = False
    for module in model.modules():
        own = [(module, "p")] if isinstance(module, nn.Dropout) else []
        holders = module, getattr(module, "config", None)
        for owner, name in [*own, *itertools.product(holders, _DROPOUTS)]:
            if isinstance(rate := getattr(owner, name, None), float) and rate:
                setattr(owner, name, None if "jitter" in name else 0.0)
                was_on = True
    return was_on


def _unit(model: Any, layout: Layout) -> float:
    """Gradients are averaged over the replicas, unless all tokens' losses are summed."""
    config, scale = model.config, 1.0
    if config.grad_scale_func:
        scale = float(config.grad_scale_func(torch.ones(1, device=next(model.parameters()).device)))
    return 1 / scale / (1 if config.calculate_per_token_loss else layout.dp.size * layout.cp.size)
