"""Keeps Ray from calling out. As it starts it asks cloud metadata addresses, even with usage
statistics off, and asks the kernel for a route to a public DNS server to learn its own address.

    isolation.py silence FOLDER     edit the copy of Ray in FOLDER
    isolation.py run COMMAND...     in a new network namespace: bring loopback up, check, and run
"""

import fcntl
import importlib.util
import os
import re
import socket
import struct
import sys
from pathlib import Path

_MARK = "# The test lane asks no metadata address."
_SILENCED = {
    "_common/usage/usage_lib.py": "def get_cloud_from_metadata_requests():\n    return 'unknown'",
    "_private/accelerators/tpu.py": "def _get_tpu_metadata(key):\n    return None",
}
# The first lists addresses that a sandbox blocks. Only Ray's own tests import the second.
_HARMLESS = {"experimental/sandbox/config.py", "_private/test_utils.py"}
_ADDRESS = re.compile(r"169\.254\.|metadata\.google|100\.100\.100\.200|fd00:ec2")
# The second makes Ray take the loopback address without looking for another.
_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1


def silence(ray):
    naming = {
        str(file.relative_to(ray))
        for file in ray.rglob("*.py")
        if _ADDRESS.search(file.read_text(errors="replace"))
    }
    if differing := naming ^ {*_SILENCED, *_HARMLESS}:
        sys.exit(f"This Ray differs in its metadata addresses. Read {sorted(differing)} first.")
    for name, definition in _SILENCED.items():
        source = (ray / name).read_text()
        if definition.partition("(")[0] + "(" not in source:
            sys.exit(f"This Ray's {name} no longer has the function to replace. Read it first.")
        (ray / name).write_text(f"{source}\n\n{_MARK}\n{definition}\n")


def why_not_isolated():
    """Return why Ray must not start in this process's children, or None."""
    if up := [name for _, name in socket.if_nameindex() if name != "lo" and _flags(name) & _UP]:
        return f"the network interfaces {up} are up"
    ray = Path(importlib.util.find_spec("ray").origin).parent
    for name, definition in _SILENCED.items():
        if not (ray / name).read_text().endswith(f"{_MARK}\n{definition}\n"):
            return f"{ray / name} would ask a metadata address"
    if any(os.environ.get(name) != value for name, value in _ENVIRONMENT.items()):
        return f"the environment lacks {_ENVIRONMENT}"
    return None


def _flags(name, request=_GET_FLAGS, flags=0):
    with socket.socket() as handle:
        answer = fcntl.ioctl(handle, request, struct.pack("16sH22x", name.encode(), flags))
    return struct.unpack_from("16sH", answer)[1]


def run(command):
    _flags("lo", _SET_FLAGS, _flags("lo") | _UP)
    os.environ.update(_ENVIRONMENT)
    if reason := why_not_isolated():
        sys.exit(f"Refusing to start: {reason}.")
    os.execvp(command[0], command)


if __name__ == "__main__":
    if sys.argv[1] == "silence":
        silence(Path(sys.argv[2], "ray"))
    else:
        run(sys.argv[2:])
