"""A training loop's handle on torchft."""

from __future__ import annotations

import io
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from npu_adapter.errors import AdapterError, UnsupportedError
from npu_adapter.parallel.fault_tolerance.extra import require_torchft
from npu_adapter.parallel.fault_tolerance.healing import ReplicaState
from npu_adapter.parallel.fsdp.mesh import data_share, sizes_of
from npu_adapter.parallel.fsdp.reductions import average_loss
from npu_adapter.parallel.fsdp.shutdown import interrupts_deferred


class FaultTolerance:
    """Joins this job, as one replica, to others that train the same model.

    Without a `lighthouse` it is off: it needs no torchft, and only counts the steps. Every rank
    of the job makes each call.

    Args:
        model: From `parallelize`.
        optimizer: Its state is healed with the model's.
        mesh: This replica's own mesh, alike in all replicas.
        lighthouse: The address of ``torchft_lighthouse``, such as ``http://10.0.0.1:29510``.
        replica: This replica's number, which it keeps when it restarts.
        replicas: How many there are when all are up.
        min_replicas: With fewer, no step is committed.
        state: Further objects to heal, with ``state_dict`` and ``load_state_dict``, by name.
        host: The only address to listen on and to advertise. The default is the one from
            which the lighthouse is reached.
        secret: Weights go only to, and come only from, replicas that hold it. The default is
            kept in the user's cache folder, which hosts may not share.
        timeout: For a collective between replicas, and for healing.
        quorum_timeout: How long a step may wait for the other replicas to start theirs.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        mesh: DeviceMesh,
        *,
        lighthouse: str | None = None,
        replica: int = 0,
        replicas: int = 1,
        min_replicas: int = 1,
        state: Mapping[str, Any] | None = None,
        host: str | None = None,
        secret: str | None = None,
        timeout: timedelta = timedelta(seconds=60),
        quorum_timeout: timedelta = timedelta(minutes=5),
    ) -> None:
        sizes_of(mesh)
        _check_numbers(lighthouse, replica, replicas, min_replicas)
        self._mesh, self._replica, self._replicas = mesh, replica, replicas
        self._manager: Any = None
        self._step, self._in_step = 0, False
        if lighthouse is None:
            return
        require_torchft()
        from npu_adapter.parallel.fault_tolerance.group import ProcessGroupHCCL
        from npu_adapter.parallel.fault_tolerance.servers import start_manager

        _check_members(model, state or {})
        healed = ReplicaState(model, optimizer, state or {})
        self._group = ProcessGroupHCCL(timeout)
        self._manager, self._transport, self._store = start_manager(
            lighthouse,
            host,
            secret,
            timeout,
            pg=self._group,
            state_dict=healed.state_dict,
            load_state_dict=healed.load_state_dict,
            min_replica_size=min_replicas,
            replica_id=f"replica_{replica}",
            quorum_timeout=quorum_timeout,
            # Healing then ends before the forward pass, so the step reads its own data.
            use_async_quorum=False,
        )
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_all_reduce_hook(self._average)

    @property
    def step(self) -> int:
        """The number of committed steps. Healing moves it forward in `begin_step`."""
        return self._manager.current_step() if self._manager else self._step

    @property
    def participants(self) -> int:
        """The number of replicas in the step that was begun last."""
        return self._manager.num_participants() if self._manager else 1

    def data_share(self) -> tuple[int, int]:
        """Return which share of the data this rank reads, and the shares of all replicas."""
        share, shares = data_share(self._mesh)
        return self._replica * shares + share, self._replicas * shares

    def begin_step(self) -> None:
        """Agree on who takes part, and heal this replica if it is behind."""
        self._in_step = True
        if self._manager:
            self._manager.start_quorum()
            if self._transport.refusal:
                raise AdapterError(self._transport.refusal)

    def average_loss(self, loss: Tensor) -> Tensor:
        """The mean over all ranks and replicas. It is void if the step is then not committed."""
        mean = average_loss(loss, self._mesh)
        if self._manager:
            self._average(mean)
        return mean

    def commit(self) -> bool:
        """End the step. Only if this is true are the gradients whole, and may be applied."""
        self._require_step()
        self._in_step = False
        if not self._manager:
            self._step += 1
            return True
        if self._manager.should_commit():
            return True
        # If only some ranks were healed, the replica is as far behind as its last rank.
        step = torch.tensor([self.step], dtype=torch.int32, device=self._mesh.device_type)
        dist.all_reduce(step, dist.ReduceOp.MIN)
        self.load_state_dict({"step": int(step)})
        return False

    def state_dict(self) -> dict[str, int]:
        """Save this with a checkpoint on disk, so that a restarted job knows who is ahead."""
        return {"step": self.step}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._step = state["step"]
        if self._manager:
            self._manager.load_state_dict({**self._manager.state_dict(), "step": self._step})

    def shutdown(self) -> None:
        """Stop this replica's servers and its group. Call it before `parallel.shutdown`."""
        if self._manager:
            with interrupts_deferred():
                self._manager.shutdown()
                self._group.shutdown()

    def _average(self, tensor: Tensor) -> None:
        self._require_step()
        # The manager keeps a failure to itself, and then votes against the step.
        self._manager.allreduce(tensor).wait()

    def _require_step(self) -> None:
        if not self._in_step:
            raise AdapterError(
                "No step is under way. Call begin_step() before the forward pass, and commit() "
                "once, after backward and average_loss()."
            )


def _check_numbers(lighthouse: str | None, replica: int, replicas: int, least: int) -> None:
    if not (0 <= replica < replicas and 1 <= least <= replicas):
        raise UnsupportedError(
            f"replica={replica} and min_replicas={least} do not fit replicas={replicas}. Number "
            "the replicas from 0, and require from one to all of them."
        )
    if lighthouse is None and replicas > 1:
        raise UnsupportedError(
            f"replicas={replicas} would train apart, each on a part of the data. Give the address "
            "of a torchft_lighthouse as lighthouse=."
        )
    if lighthouse is not None and urlsplit(lighthouse).scheme not in ("http", "https"):
        raise UnsupportedError(f"lighthouse={lighthouse!r} is no address. Write http://host:port.")


def _check_members(model: nn.Module, state: Mapping[str, Any]) -> None:
    if not isinstance(model, FSDPModule):
        raise UnsupportedError(
            "the replicas average their gradients in FSDP2's hook, and this model is not sharded. "
            "Call parallelize first."
        )
    for name, member in state.items():
        if not (hasattr(member, "state_dict") and hasattr(member, "load_state_dict")):
            raise UnsupportedError(
                f"state[{name!r}] cannot be healed. Give it state_dict and load_state_dict methods."
            )
        # Found out now, and not when a replica has died.
        saved = io.BytesIO()
        torch.save(member.state_dict(), saved)
        saved.seek(0)
        if types := torch.serialization.get_unsafe_globals_in_checkpoint(saved):
            raise UnsupportedError(
                f"state[{name!r}] holds {', '.join(types)}, and healing loads only tensors and "
                "plain data. Convert those in its state_dict(), or allow them with "
                "torch.serialization.add_safe_globals."
            )
