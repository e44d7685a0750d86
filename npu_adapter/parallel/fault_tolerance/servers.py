"""Starts torchft's manager with its store and checkpoint server, all on one address."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist
import torchft.manager

from npu_adapter.errors import AdapterError
from npu_adapter.parallel.fault_tolerance.transport import Transport, users_secret
from npu_adapter.patching.in_call import swapped


def start_manager(
    lighthouse: str, host: str | None, secret: str | None, timeout: timedelta, **options: Any
) -> tuple[Any, Transport, dist.Store | None]:
    """Rank 0 also gets a store, which must live as long as the manager. Every rank calls it."""
    host = host or _address_towards(lighthouse)
    secret = secret or users_secret()
    store = _start_store(host, timeout) if dist.get_rank() == 0 else None
    store_address = [host, store and store.port]
    dist.broadcast_object_list(store_address, 0)
    transport = Transport(*_resolve(host), _in_url(host), secret, timeout)
    try:
        with _manager_bound_to(host):
            manager = torchft.Manager(
                rank=dist.get_rank(),
                world_size=dist.get_world_size(),
                store_addr=store_address[0],
                store_port=store_address[1],
                lighthouse_addr=lighthouse,
                hostname=_in_url(host),
                checkpoint_transport=transport,
                timeout=timeout,
                connect_timeout=timeout,
                **options,
            )
    except (RuntimeError, TimeoutError) as error:
        transport.shutdown()
        raise AdapterError(
            f"torchft's manager did not start ({error}). Check that torchft_lighthouse is running "
            f"at {lighthouse}."
        ) from error
    return manager, transport, store


def _address_towards(lighthouse: str) -> str:
    """The local address from which the lighthouse is reached. No packet is sent."""
    family, address = _resolve(urlsplit(lighthouse).hostname or "")
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        try:
            route.connect((address, 1))
        except OSError as error:
            raise AdapterError(f"There is no route to {lighthouse} ({error}). Check it.") from error
        return route.getsockname()[0]


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    except OSError as error:
        raise AdapterError(f"{host!r} does not resolve ({error}). Give an address.") from error
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, str(address[0])


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _start_store(host: str, timeout: timedelta) -> dist.TCPStore:
    """Not the launcher's store, which keeps the addresses of a replica's earlier life."""
    options: dict[str, Any] = {"is_master": True, "timeout": timeout, "wait_for_workers": False}
    family, address = _resolve(host)
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, master_listen_fd=listener.detach(), **options)


@contextmanager
def _manager_bound_to(host: str) -> Iterator[None]:
    """torchft has no option for it, and listens on every interface."""
    stock = torchft.manager.ManagerServer

    def server(*, bind: str, **options: Any) -> Any:
        bind = f"{_in_url(_resolve(host)[1])}:{bind.rpartition(':')[2]}"
        return stock(bind=bind, **options)

    with swapped(torchft.manager, ManagerServer=server):
        yield
