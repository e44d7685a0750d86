"""Two replicas of two ranks train. One is killed in mid-step, restarts, and heals from the other.

    python examples/fault_tolerance.py

It needs the fault-tolerance extra and four cards; without them put NPU_ADAPTER_EMULATE=1 in front.
Everything listens on loopback only, and no checkpoint is written.
"""

import npu_adapter  # noqa: F401  # isort: skip

import argparse
import json
import logging
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # Optimizers import it on first use, which would be once in every rank.
import torch.distributed as dist
import torch_npu
from torch import nn

from npu_adapter import checkpoint, parallel
from npu_adapter.parallel import FaultTolerance

REPLICAS, RANKS, WIDTH = 2, 2, 16
# Counted in steps that both replicas took part in, since one last joined.
KILL_AFTER, STOP_AFTER = 3, 5
HEARTBEAT_TIMEOUT_MS, PATIENCE = 2000, 180
MAX_NORM = 0.5


def build_model() -> nn.Module:
    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(*layers, nn.Linear(WIDTH, 1))


def build_optimizer(model: nn.Module) -> tuple[torch.optim.Optimizer, Any]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)


def loss_on(model: nn.Module, step: int, share: int, device: str) -> torch.Tensor:
    generator = torch.Generator().manual_seed(step * REPLICAS * RANKS + share)
    inputs = torch.randn(8, WIDTH, generator=generator).to(device)
    return (model(inputs) - inputs[:, :1]).square().mean()


def die_during_backward(block: nn.Module) -> None:
    """By the time its gradient reaches `block`, the later blocks have been averaged."""

    def arm(module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        output.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))

    block.register_forward_hook(arm)


def train(replica: int, rank: int, life: int, lighthouse: str, folder: str, start: Any) -> None:
    torch_npu.npu.set_device(replica * RANKS + rank)
    dist.init_process_group(
        "hccl",
        init_method=Path(folder, f"store-{replica}-{life}").as_uri(),
        rank=rank,
        world_size=RANKS,
        timeout=timedelta(seconds=PATIENCE),
    )
    # The restarted replica starts from other weights, so only healing can make them equal.
    torch.manual_seed(life)
    mesh = parallel.build_mesh()
    model = build_model()
    blocks = list(model.children())[:-1]
    parallel.parallelize(model, mesh, blocks=blocks)
    optimizer, schedule = build_optimizer(model)
    ft = FaultTolerance(
        model,
        optimizer,
        mesh,
        lighthouse=lighthouse,
        replica=replica,
        replicas=REPLICAS,
        state={"schedule": schedule},
        host="127.0.0.1",
    )
    if life == 0:
        start.wait(PATIENCE)

    def report(**event: Any) -> None:
        if rank == 0:
            with Path(folder, f"events-{replica}").open("a") as events:
                print(json.dumps({"life": life, "time": time.time(), **event}), file=events)

    together = 0
    while together < STOP_AFTER:
        if (replica, life, together) == (1, 0, KILL_AFTER):
            die_during_backward(blocks[0])
        ft.begin_step()
        step = ft.step
        optimizer.zero_grad()
        loss = loss_on(model, step, ft.data_share()[0], "npu")
        loss.backward()
        norm = parallel.clip_grad_norm_(model.parameters(), MAX_NORM, mesh)
        loss = ft.average_loss(loss)
        if committed := ft.commit():
            optimizer.step()
            schedule.step()
        together = together + 1 if committed and ft.participants == REPLICAS else 0
        outcome = {"loss": loss.item(), "norm": norm.item()} if committed else {}
        report(step=step, replicas=ft.participants, committed=committed, **outcome)

    weights = checkpoint.to_cpu(model.state_dict())
    report(weights={name: weight.tolist() for name, weight in weights.items()})
    ft.shutdown()
    parallel.shutdown()


@contextmanager
def running_lighthouse(log: Path) -> Iterator[str]:
    files = metadata.files("torchft") or []
    program = next(file.locate() for file in files if file.name == "torchft_lighthouse")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        *(str(program), f"--bind=127.0.0.1:{port}", "--min_replicas=1", "--quorum_tick_ms=20"),
        f"--heartbeat_timeout_ms={HEARTBEAT_TIMEOUT_MS}",
    ]
    env = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    with log.open("w") as out, subprocess.Popen(command, env=env, stdout=out, stderr=out) as server:
        try:
            wait_until(lambda: server.poll() is not None or accepts(port), "the lighthouse")
            if server.poll() is not None:
                sys.exit(f"torchft_lighthouse ended:\n{log.read_text()}")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def accepts(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition: Any, what: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"FAILED: waited {PATIENCE} s for {what}.")
        time.sleep(0.05)


def run() -> list[list[dict[str, Any]]]:
    """Play the cluster's scheduler, and return each replica's events."""
    # Forked before any device is in use, which spares each rank the imports.
    processes = multiprocessing.get_context("fork")
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="npu-adapter-"))
        lighthouse = stack.enter_context(running_lighthouse(Path(folder, "lighthouse.log")))
        start = processes.Barrier(REPLICAS * RANKS)

        def launch(replica: int, life: int) -> list[Any]:
            ranks = [
                processes.Process(target=train, args=(replica, r, life, lighthouse, folder, start))
                for r in range(RANKS)
            ]
            for rank in ranks:
                rank.start()
                stack.callback(rank.join, PATIENCE)
                stack.callback(rank.kill)
            return ranks

        def events(replica: int) -> list[dict[str, Any]]:
            path = Path(folder, f"events-{replica}")
            lines = path.read_text().split("\n")[:-1] if path.exists() else []
            return [json.loads(line) for line in lines]

        def watch(ranks: list[Any], condition: Any, what: str) -> None:
            wait_until(lambda: any(rank.exitcode for rank in ranks) or condition(), what)
            if any(rank.exitcode for rank in ranks):
                sys.exit(f"FAILED: a rank ended while waiting for {what}; its error is above.")

        survivor, victim = launch(0, 0), launch(1, 0)
        watch(survivor, lambda: any(rank.exitcode for rank in victim), "the kill")
        for rank in victim:
            rank.kill()
        seen = len(events(1))
        watch(survivor, lambda: any(map(is_alone, events(0)[seen:])), "a step of the survivor")
        ranks = [*survivor, *launch(1, 1)]
        watch(ranks, lambda: all(rank.exitcode == 0 for rank in ranks), "the end of training")
        return [events(replica) for replica in range(REPLICAS)]


def is_alone(event: dict[str, Any]) -> bool:
    return event.get("committed", False) and event["replicas"] == 1


def summarise(survivor: list[dict[str, Any]], victim: list[dict[str, Any]]) -> None:
    steps = survivor[:-1]
    for event in steps:
        outcome = f"loss {event['loss']:.4f}" if event["committed"] else "DISCARDED"
        print(f"step {event['step']:3}  replicas {event['replicas']}  {outcome}")
    failed = [index for index, event in enumerate(steps) if not event["committed"]]
    if not failed:
        sys.exit("FAILED: the survivor discarded no step.")
    before = steps[failed[0] - 1]
    after = next(event for event in steps[failed[0] :] if event["committed"])
    back = next(event for event in victim if event["life"] == 1 and event["committed"])
    print(
        f"\nThe survivor discarded {len(failed)} step(s) and lost no committed one. It went "
        f"{after['time'] - before['time']:.1f} s without a commit.\n"
        f"The killed replica missed {back['step'] - after['step']} step(s) and "
        f"{back['time'] - before['time']:.1f} s, and healed from its peer."
    )
    if survivor[-1]["weights"] != victim[-1]["weights"]:
        sys.exit("FAILED: the replicas end with different weights.")
    print("Both replicas end with identical weights.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--events", type=Path, help="also write both replicas' events, as JSON")
    options = parser.parse_args()
    if torch_npu.npu.device_count() < REPLICAS * RANKS:
        parser.error(f"this needs {REPLICAS * RANKS} NPUs, or NPU_ADAPTER_EMULATE=1")
    os.environ.update(TORCHFT_USE_OTEL="false", GLOO_SOCKET_IFNAME="lo", no_proxy="127.0.0.1")
    os.environ.setdefault("RUST_LOG", "error")
    # It logs the failure that this example causes with several tracebacks.
    logging.getLogger("torchft").setLevel(logging.CRITICAL)
    parallel.ProcessGroupHCCL  # noqa: B018  # Imports torchft, or says how to install it.
    events = run()
    if options.events:
        options.events.write_text(json.dumps(events))
    summarise(*events)


if __name__ == "__main__":
    main()
