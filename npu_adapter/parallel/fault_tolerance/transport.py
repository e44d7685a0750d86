"""torchft's checkpoint server, for holders of the job's secret alone, and without code."""

from __future__ import annotations

import hmac
import os
import pickle
import secrets
import socket
import tempfile
import urllib.request
from contextlib import suppress
from datetime import timedelta
from http.server import ThreadingHTTPServer
from typing import Any

from torchft.checkpointing import HTTPTransport, http_transport

from npu_adapter.cache_folder import cache_folder
from npu_adapter.errors import AdapterError
from npu_adapter.patching.in_call import swapped

_SAME_SECRET = "Give every replica the same secret=, from a file or a variable of your own."


def users_secret() -> str:
    """One for all jobs of this user that see the same cache folder. The first rank makes it."""
    folder = cache_folder("fault_tolerance")
    if folder is None or not os.access(folder, os.W_OK):
        raise AdapterError(f"There is no private cache folder to keep a secret in. {_SAME_SECRET}")
    with tempfile.NamedTemporaryFile("w", dir=folder) as draft, suppress(FileExistsError):
        print(secrets.token_hex(32), file=draft, flush=True)
        os.link(draft.name, folder / "secret")
    return (folder / "secret").read_text().strip()


class Transport(HTTPTransport):
    """The secret is never sent. Each side signs the server's address, so that a signature is of
    no use at any other server.

    Attributes:
        refusal: Why healing can never succeed. torchft would only discard step after step.
    """

    def __init__(
        self, family: socket.AddressFamily, address: str, host: str, secret: str, timeout: timedelta
    ) -> None:
        self.refusal: str | None = None
        self._host, self._secret = host, secret.encode()
        transport = self

        class Server(ThreadingHTTPServer):
            address_family = family
            request_queue_size = 1024

            def __init__(self, _: Any, handler: Any) -> None:
                super().__init__((address, 0), transport._guarded(handler))

        with swapped(http_transport, _IPv6HTTPServer=Server):
            super().__init__(timeout, num_chunks=0)

    def address(self) -> str:
        return f"http://{self._host}:{self._server.server_address[1]}/checkpoint/"

    def metadata(self) -> str:
        return f"{self.address()}#{self._sign('serves', self.address())}"

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        address, _, signature = metadata.partition("#")
        if not self._is_signed(signature, "serves", address):
            self.refusal = f"This replica's secret is not that of its peer. {_SAME_SECRET}"
            raise AdapterError(self.refusal)
        headers = {"Authorization": self._sign("asks", address)}
        request = urllib.request.Request(f"{address}{step}/full", headers=headers)
        # A proxy from the environment would see the weights.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=timeout.total_seconds()) as stream:
            try:
                return http_transport._streaming_load(stream, weights_only=True)
            except pickle.UnpicklingError as error:
                self.refusal = (
                    f"The peer's state holds more than tensors and plain data ({error}). Convert "
                    "it in state_dict(), or allow its type with add_safe_globals."
                )
                raise AdapterError(self.refusal) from error

    def _guarded(self, handler: Any) -> type:
        transport = self

        class Guarded(handler):
            def do_GET(self) -> None:
                signature = self.headers.get("Authorization", "")
                if transport._is_signed(signature, "asks", transport.address()):
                    super().do_GET()
                else:
                    self.send_error(403)

        return Guarded

    def _sign(self, role: str, address: str) -> str:
        return hmac.new(self._secret, f"{role} {address}".encode(), "sha256").hexdigest()

    def _is_signed(self, signature: str, role: str, address: str) -> bool:
        return hmac.compare_digest(signature.encode(), self._sign(role, address).encode())
