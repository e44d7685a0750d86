"""Starts every process of the tools, and leaves none of them, or of their children, behind."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import pkgutil
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, NoReturn

from npu_adapter.patching.activation import CHILD_PROGRAM


class Child:
    """Calls the function `entry`, ``"module:name"``, with a connection and the `arguments`.

    Its process has this one's path, and has not activated the adapter. It leads a process group,
    which also holds all that it starts. Without an `output`, what it prints is kept.
    """

    def __init__(
        self, entry: str, *arguments: Any, environ: Mapping[str, str], output: IO[Any] | None = None
    ) -> None:
        self.messages: list[Any] = []
        self._connection, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115  # Closed by stop().
        self._log_start = 0
        flags = ["-P"] * getattr(sys.flags, "safe_path", False)
        path = [os.path.abspath(folder) for folder in sys.path]
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-c", CHILD_PROGRAM, entry, str(theirs.fileno()), *path],
                env=environ,
                pass_fds=[theirs.fileno()],
                stdin=None if output else subprocess.DEVNULL,
                stdout=output or self._log,
                stderr=None if output else self._log,
                start_new_session=True,
            )
        self.pid = self._process.pid
        self.send(*arguments)

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *error: object) -> None:
        stop([self])

    def send(self, *message: Any) -> None:
        self._log_start = os.fstat(self._log.fileno()).st_size
        with contextlib.suppress(OSError):  # If it has died, poll() says so.
            self._connection.send(message)

    def poll(self) -> int | None:
        """Collect its messages, and return its status. Unreaped, its group's id stays ours."""
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        with contextlib.suppress(EOFError, OSError):
            while self._connection.poll():
                self.messages.append(self._connection.recv())
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def freeze(self) -> None:
        """With all that it has started, until `stop`."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGSTOP)

    def has_ended(self) -> bool:
        return self.poll() is not None

    def how_it_died(self) -> str:
        """With what it printed last since `send`, without the frames of a traceback."""
        self._log.seek(self._log_start)
        lines = self._log.read().decode(errors="replace").strip().splitlines()[-8:]
        last = itertools.takewhile(lambda line: not line.startswith(" "), reversed(lines))
        return f"the process died with status {self.poll()}. {' '.join(list(last)[::-1])}".strip()


def wait_until(condition: Callable[[], Any], seconds: float = math.inf) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return result


def stop(children: Sequence[Child], seconds: float = 0) -> None:
    """Give them `seconds` to heed SIGTERM. One that hangs in the driver may outlast SIGKILL too."""
    for number, limit in [(signal.SIGTERM, seconds)] * bool(seconds) + [(signal.SIGKILL, 60)]:
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, number)
        wait_until(lambda: None not in [child.poll() for child in children], limit)
    for child in children:
        child._process.poll()
        child._connection.close()
        child._log.close()


def serve(entry: str, descriptor: str) -> None:
    """The child's side. It ends, with all its children, once the parent has gone in any way."""
    lifeline = select.poll()
    lifeline.register(os.dup(int(descriptor)), select.POLLRDHUP)

    def end_with_parent() -> None:
        lifeline.poll()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    connection = Connection(int(descriptor))
    arguments = connection.recv()
    pkgutil.resolve_name(entry)(connection, *arguments)


def become(command: list[str], environ: Mapping[str, str]) -> NoReturn:
    """The command takes this process's place, so its status and signals are its own."""
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], command, environ)


def call(command: list[str], environ: Mapping[str, str]) -> int:
    """Pass signals on to the command, and return its status as a shell would."""
    with subprocess.Popen(command, env=environ) as job, contextlib.ExitStack() as stack:

        def pass_on(number: int, frame: Any) -> None:
            # A terminal has sent Ctrl-C to the command too.
            if number != signal.SIGINT or not os.isatty(0):
                job.send_signal(number)

        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
        status = job.wait()
    return status if status >= 0 else 128 - status


def run_with_offspring(
    command: list[str], environ: Mapping[str, str], folder: str, seconds: float
) -> int:
    """Return its status once all that it started has ended too, or `seconds` later. For a child."""
    ended, alive = os.pipe()
    status = subprocess.call(command, env=environ, cwd=folder, pass_fds=[alive])
    os.close(alive)
    select.select([ended], [], [], seconds)
    return status


def in_forks(calls: Sequence[Callable[[], Any]], at_once: int) -> list[tuple[Any, str]]:
    """Return each call's result, or None if it died, and what it printed. For use in a child."""
    running: set[int] = set()
    with contextlib.ExitStack() as stack:
        files = [[stack.enter_context(tempfile.TemporaryFile("a+b")) for _ in "12"] for _ in calls]
        for call, (result, log) in zip(calls, files, strict=True):
            while len(running) == at_once:
                running.discard(os.wait()[0])
            if (pid := os.fork()) == 0:
                try:
                    os.dup2(log.fileno(), 1)
                    os.dup2(log.fileno(), 2)
                    result.write(json.dumps(call()).encode())
                    result.flush()
                finally:
                    os._exit(0)
            running.add(pid)
        for pid in running:
            os.waitpid(pid, 0)
        return [(json.loads(_text(result) or "null"), _text(log)) for result, log in files]


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")
