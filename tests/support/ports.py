import contextlib
import secrets
import socket

# Linux hands out ports from 32768, so Gloo could take one of those before it is used.
_FIRST, _COUNT = 10000, 19000


def free_port():
    """A port of the loopback interface on which nothing listens."""
    for _ in range(100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", _FIRST + secrets.randbelow(_COUNT)))
            return probe.getsockname()[1]
    raise OSError("No port of the loopback interface is free.")
