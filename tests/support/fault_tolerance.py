"""Replicas inside a test's ranks. Every server is on loopback, and telemetry is off."""

import importlib.util
import platform
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

QUIET = {"TORCHFT_USE_OTEL": "false", "RUST_LOG": "error", "no_proxy": "127.0.0.1"}

LACKS_TORCHFT = platform.machine() != "x86_64" and importlib.util.find_spec("torchft") is None
needs_torchft = pytest.mark.skipif(LACKS_TORCHFT, reason="torchft has no wheel for this processor")


def start_lighthouse(min_replicas=1):
    """Return the server, which runs on rank 0 while it is referred to, and its address."""
    from torchft.coordination import LighthouseServer

    server = None if dist.get_rank() else LighthouseServer("127.0.0.1:0", min_replicas)
    port = [server and server.address().rpartition(":")[2]]
    dist.broadcast_object_list(port)
    return server, f"http://127.0.0.1:{port[0]}"


def join(lighthouse, seed=0, offload=False, **options):
    """Make this process group a replica that trains one linear layer."""
    from npu_adapter import parallel

    torch.manual_seed(seed)
    mesh = parallel.build_mesh()
    model = parallel.parallelize(torch.nn.Linear(2, 2), mesh, blocks=[], cpu_offload=offload)
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"lighthouse": lighthouse, "quorum_timeout": timedelta(seconds=60), **options}
    return parallel.FaultTolerance(model, optimizer, mesh, **options), model, optimizer
