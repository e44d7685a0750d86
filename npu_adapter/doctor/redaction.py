"""Makes a report fit for pasting in public. Other programs' errors can hold anything."""

from __future__ import annotations

import ipaddress
import re
import socket
from collections.abc import Mapping
from typing import Any

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASS|CREDENTIAL|AUTH|(^|_)(API_?)?KEY($|_)|_SK$", re.I)
_HOST = re.compile(
    r"(?<=://)[^/\s]+"  # The user and the host of a URL
    r"|(?<=\()[\w.-]*[a-z][\w.-]*(?=, \d{4,5}\))"  # c10d's (host, port)
    r"|(?<=\[)[\w.:-]+(?=\]:\d)"  # and its [host]:port
)
_ADDRESS = re.compile(
    r"(?<![\w:.])[\da-f]*:[\da-f:]*:[\da-f]+(?![\w:])"
    r"|(?<![\w.])(?<!CANN )\d+(\.\d+){3}(?!\w|\.\d)"
)
# These may have four numbers, as an address does.
_VERSIONS = ("cann", "driver")


def redacted(value: Any, environ: Mapping[str, str]) -> Any:
    """Take out secrets, the user's name, and the names and addresses of hosts."""
    if isinstance(value, dict):
        return {k: item if k in _VERSIONS else redacted(item, environ) for k, item in value.items()}
    if isinstance(value, list):
        return [redacted(item, environ) for item in value]
    if not isinstance(value, str):
        return value
    for name, secret in environ.items():
        if _SECRET_NAME.search(name) and len(secret) >= 6:
            value = value.replace(secret, "***")
    value = _ADDRESS.sub(_masked_address, _HOST.sub("***", value))
    for host in filter(None, (socket.gethostname(), environ.get("MASTER_ADDR"))):
        # Nodes of one cluster differ in their numbers.
        alike = re.sub(r"\d+", r"\\d+", re.escape(host.partition(".")[0]))
        if re.search("[A-Za-z]", host):
            value = re.sub(rf"(?<![\w./-]){alike}(\.[\w-]+)*(?![\w-])", "***", value)
    home = environ.get("HOME", "").rstrip("/")
    return re.sub(rf"(?<![\w/]){re.escape(home)}(?=/)", "~", value) if home else value


def _masked_address(found: re.Match[str]) -> str:
    try:
        ipaddress.ip_address(found[0])
    except ValueError:
        return found[0]
    return "***"
