"""Starts a worker, and turns its death or its silence into an answer."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing import Pipe
from typing import Any

# It gets this process's path, so that it imports the same Megatron and the same adapter.
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[2]); "
    "from npu_adapter.acceptance.worker import serve; serve(int(sys.argv[1]))"
)


class Worker:
    def __init__(self, environ: dict[str, str]) -> None:
        self.connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  # Closed by stop().
        self._log_start = 0
        path = json.dumps([os.path.abspath(entry) for entry in sys.path])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), path],
                env=environ,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )

    def ask(self, *request: str) -> None:
        self._log_start = os.fstat(self._log.fileno()).st_size
        with contextlib.suppress(OSError):  # If it has died, answer() says so.
            self.connection.send(request)

    def answer(self, seconds: float, give_up: Callable[[], bool] = bool) -> dict[str, Any]:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(EOFError, OSError):
            while not self.connection.poll(0.25):
                if self._process.poll() is not None:
                    raise EOFError
                if give_up():
                    return {"outcome": "abandoned", "detail": "stopped, as another rank failed"}
                if time.monotonic() > deadline:
                    return {"outcome": "hung", "detail": f"no answer after {seconds:g} s"}
            return self.connection.recv()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        ending = f"the process died with status {self._process.returncode}"
        return {"outcome": "crashed", "detail": f"{ending}. {self._last_words()}".strip()}

    def _last_words(self) -> str:
        """What it printed last, without the frames of a traceback."""
        self._log.seek(self._log_start)
        lines = self._log.read().decode(errors="replace").strip().splitlines()[-8:]
        last = itertools.takewhile(lambda line: not line.startswith(" "), reversed(lines))
        return " ".join(reversed(list(last)))

    def stop(self) -> None:
        """End it with the checkpoint writers that it forked. A kernel that hangs heeds no less."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(60)
        self.connection.close()
        self._log.close()
