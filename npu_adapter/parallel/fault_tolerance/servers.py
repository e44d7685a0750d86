"""Starts torchft's manager with its store and checkpoint server, on one address if asked."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from http.server import ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist
import torchft.manager
from torchft.checkpointing import HTTPTransport, http_transport

from npu_adapter.errors import AdapterError
from npu_adapter.patching.in_call import swapped


def start_manager(
    lighthouse: str, host: str | None, timeout: timedelta, **options: Any
) -> tuple[Any, dist.Store | None]:
    """Return the manager, and on rank 0 the store that must live as long. Every rank calls it."""
    host = host or _loopback_of(lighthouse)
    advertised = host or socket.gethostname()
    store = _start_store(host, timeout) if dist.get_rank() == 0 else None
    store_address = [advertised, store and store.port]
    dist.broadcast_object_list(store_address, 0)
    transport = _Transport(host, timeout) if host else HTTPTransport(timeout, num_chunks=0)
    try:
        with _manager_bound_to(host):
            manager = torchft.Manager(
                rank=dist.get_rank(),
                world_size=dist.get_world_size(),
                store_addr=store_address[0],
                store_port=store_address[1],
                lighthouse_addr=lighthouse,
                hostname=_in_url(advertised),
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
    return manager, store


def _loopback_of(lighthouse: str) -> str | None:
    """With the lighthouse on loopback all replicas are on this host, and need no open port."""
    name = urlsplit(lighthouse).hostname or ""
    try:
        return name if ipaddress.ip_address(name).is_loopback else None
    except ValueError:
        return "127.0.0.1" if name == "localhost" else None


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        family, *_, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    except OSError as error:
        raise AdapterError(
            f"host={host!r} does not resolve ({error}). Give an address of this machine."
        ) from error
    return family, str(address[0])


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _start_store(host: str | None, timeout: timedelta) -> dist.TCPStore:
    """Not the launcher's store, which keeps the addresses of a replica's earlier life."""
    options: dict[str, Any] = {"is_master": True, "timeout": timeout, "wait_for_workers": False}
    if host is None:
        return dist.TCPStore(socket.gethostname(), 0, **options)
    family, address = _resolve(host)
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, master_listen_fd=listener.detach(), **options)


@contextmanager
def _manager_bound_to(host: str | None) -> Iterator[None]:
    """torchft has no option for it, and listens on every interface."""
    stock = torchft.manager.ManagerServer

    def server(*, bind: str, **options: Any) -> Any:
        if host:
            bind = f"{_in_url(_resolve(host)[1])}:{bind.rpartition(':')[2]}"
        return stock(bind=bind, **options)

    with swapped(torchft.manager, ManagerServer=server):
        yield


class _Transport(HTTPTransport):
    """torchft's own listens on every interface, and advertises the host's name."""

    def __init__(self, host: str, timeout: timedelta) -> None:
        self._host = host
        family, address = _resolve(host)

        class Server(ThreadingHTTPServer):
            address_family = family
            request_queue_size = 1024

            def __init__(self, _: Any, handler: Any) -> None:
                super().__init__((address, 0), handler)

        with swapped(http_transport, _IPv6HTTPServer=Server):
            super().__init__(timeout, num_chunks=0)

    def address(self) -> str:
        return f"http://{_in_url(self._host)}:{self._server.server_address[1]}/checkpoint/"
